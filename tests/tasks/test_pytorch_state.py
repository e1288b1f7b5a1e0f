"""What TorchTask keeps and undoes in a module: TorchScript, frozen layers and random frozen weights."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import simeon
from simeon import Context, TorchTask
from simeon.privacy import Ledger, Noise
from simeon.privacy.dp.records import RecordPrivacy
from simeon.privacy.dp.sgd import PrivateSGD
from simeon.privacy.dp.snapshot import Snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")

NOISE = Noise(epsilon=50.0)
INPUTS = torch.randn(8, 2, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS.flip(1))


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.register_buffer("peak", torch.zeros(2))
        self.register_buffer("total", torch.zeros(2))
        self.calls = 0

    def forward(self, inputs):
        self.peak.copy_(torch.maximum(self.peak, inputs.amax(0)))
        self.total = self.total + inputs.sum(0)
        self.calls += 1
        return self.linear(inputs) + self.calls


def private_context():
    return Context(dp=RecordPrivacy(NOISE, Ledger(NOISE, {}), rounds=1))


def test_a_scripted_module_starts_afresh_for_each_site():
    plain = TorchTask(Observer, mse_loss, shared=["peak", "total"])
    expected = plain.train(plain.initial(0), DATA, Context())
    task = TorchTask(lambda: torch.jit.script(Observer()), mse_loss, shared=["peak", "total"])
    model = task.initial(0)
    for _ in range(2):
        torch.testing.assert_close(task.train(model, DATA, Context()), expected)
        assert task.evaluate(model, DATA) == pytest.approx(plain.evaluate(model, DATA))


def test_private_sgd_refuses_torchscript_at_no_cost():
    ledger = Ledger(NOISE, {})
    trainer = PrivateSGD(NOISE, ledger, rounds=1, batch_size=4, learning_rate=0.1)
    with pytest.raises(simeon.SettingError, match="TorchScript"):
        trainer.train(nn.Sequential(torch.jit.script(Observer())), INPUTS, torch.zeros(8).long())
    assert ledger.spent == 0


def test_a_private_round_returns_the_buffers_that_it_received_even_if_nothing_is_restored(monkeypatch):
    task = TorchTask(Observer, mse_loss, shared="peak", batch_size=1)
    model = task.initial(0) | {"peak": torch.full((2,), -9.0)}
    task.check(DATA, NOISE)
    monkeypatch.setattr(Snapshot, "restore", lambda _: None)
    assert task.train(model, DATA, private_context())["peak"].tolist() == [-9, -9]


def test_an_interrupted_clean_up_does_not_change_the_first_weights():
    task = TorchTask(lambda: nn.Linear(2, 2), mse_loss)
    first = task.initial(0)
    tensors = task._model_tensors
    never_left = tensors.loaded({name: tensor + 1 for name, tensor in first.items()})
    never_left.__enter__()
    with tensors.loaded(None):
        torch.testing.assert_close(tensors.read(), first, rtol=0, atol=0)


@pytest.mark.parametrize(("all_in_evaluation", "expected"), [(False, [False, False]), (True, [False, True])])
def test_a_frozen_backbone_stays_in_evaluation_mode_but_a_loaded_model_gets_its_dropout(
    all_in_evaluation, expected
):
    backbone = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).requires_grad_(False).eval()
    module = nn.Sequential(backbone, nn.Linear(2, 2))
    modes = []

    def forward(module, batch):
        modes.extend(layer.training for layer in module[0])
        return module(batch[0]), batch[1]

    task = TorchTask(module.eval() if all_in_evaluation else module, mse_loss, forward=forward)
    assert list(task.train(task.initial(0), DATA, Context())) == ["1.weight", "1.bias"]
    assert modes == expected


def bert_with_a_random_pooler():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    with torch.random.fork_rng():
        torch.manual_seed(5)
        base = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
    base.bert.pooler.dense.reset_parameters()
    return peft.get_peft_model(base.eval(), peft.LoraConfig(task_type="SEQ_CLS", r=2))


def test_an_adapter_reloads_as_the_model_that_was_trained_or_asks_for_the_seed(tmp_path):
    tokens = torch.arange(8).view(2, 4)
    data = [{"input_ids": row, "labels": row[0] % 2} for row in tokens]
    task = TorchTask(bert_with_a_random_pooler)
    run = simeon.simulate(task, [data] * 3, rounds=1, rule="mean", seed=3, folder=tmp_path)
    weights = load_file(next(tmp_path.rglob("model.safetensors")))
    pooler = "base_model.model.bert.pooler.dense"
    assert weights.keys() - run.model.keys() == {f"{pooler}.weight", f"{pooler}.bias"}
    by_peft = bert_with_a_random_pooler().eval()
    peft.set_peft_model_state_dict(by_peft, dict(weights))
    fresh = TorchTask(bert_with_a_random_pooler)
    expected = task.to_module(run.model)(tokens).logits
    for module in by_peft, fresh.to_module(weights), fresh.to_module(run.model, seed=3):
        assert torch.equal(module(tokens).logits, expected)
    task.initial(4)
    for unsure in fresh, task:
        with pytest.raises(simeon.SettingError, match="give the run's seed"):
            unsure.to_module(run.model)


def test_a_pattern_that_lacks_pefts_prefix_is_corrected():
    with pytest.raises(simeon.SettingError, match=r"did you mean '\*classifier\*'"):
        TorchTask(bert_with_a_random_pooler, local="classifier.*").initial(0)
