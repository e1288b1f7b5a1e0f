"""TorchTask under DP-SGD: what it trains, what it refuses, and what never reaches the model."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, TensorDataset, WeightedRandomSampler

import simeon
from simeon import Context, TorchTask
from simeon.privacy import Ledger, Noise
from simeon.privacy.dp import records
from simeon.privacy.dp.records import RecordPrivacy

NOISE = Noise(epsilon=50.0, clip=0.05)


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(records, "calibrate", lambda *_: 1e-12)
    monkeypatch.setattr(Ledger, "charge", lambda *_: None)


def private_context(ledger=None):
    return Context(dp=RecordPrivacy(NOISE, ledger or Ledger(NOISE, {}), rounds=1))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1.0)


def table(rows=12):
    inputs = torch.randn(rows, 6, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :1].clone())


def sentences(count=6):
    random = np.random.default_rng(0)
    return [torch.tensor(random.integers(1, 20, random.integers(3, 7))) for _ in range(count)]


def padded_pairs(tokens):
    return pad_sequence(tokens, batch_first=True), torch.stack([row[0] % 2 for row in tokens])


def for_language_model(tokens):
    ids = pad_sequence(tokens, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids.sign(), "labels": labels})


def gpt2():
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, **dropouts, bos_token_id=0, eos_token_id=0, initializer_range=0.3
    )
    return transformers.GPT2LMHeadModel(config)


def lora():
    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=4, task_type="CAUSAL_LM", fan_in_fan_out=True))


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **sizes, **dropouts))


class Reader(nn.Module):
    """It pools over the padding too, so a longer record in a batch would change the others' gradients."""

    def __init__(self, mixer):
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.mixer = mixer
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 2))

    def forward(self, tokens):
        hidden = self.words(tokens)
        arguments = [hidden] * 3 if isinstance(self.mixer, nn.MultiheadAttention) else [hidden]
        hidden = self.mixer(*arguments)
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        return super().train(False)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True), 1)


def perceptron(middle):
    return nn.Sequential(nn.Linear(6, 4), middle, nn.Linear(4, 1))


TEXT = DataLoader(sentences(), batch_size=6, collate_fn=for_language_model)
RAGGED = DataLoader(sentences(), batch_size=6, collate_fn=padded_pairs)
EVEN = DataLoader(TensorDataset(*padded_pairs(sentences())), batch_size=6)
TABLE = DataLoader(table(), batch_size=12, shuffle=True)
CASES = {
    "perceptron": (lambda: perceptron(nn.Tanh()), nn.HuberLoss(), TABLE),
    "summed loss": (lambda: perceptron(nn.Tanh()), nn.L1Loss(reduction="sum"), TABLE),
    "GroupNorm": (lambda: perceptron(nn.GroupNorm(1, 4)), mse_loss, TABLE),
    "frozen BatchNorm": (lambda: perceptron(FrozenNorm(nn.BatchNorm1d(4))), mse_loss, TABLE),
    "BatchNorm left frozen": (
        lambda: perceptron(nn.BatchNorm1d(4).requires_grad_(False).eval()),
        mse_loss,
        TABLE,
    ),
    "LSTM": (lambda: Reader(nn.LSTM(8, 8, batch_first=True)), cross_entropy, RAGGED),
    "attention": (lambda: Reader(nn.MultiheadAttention(8, 2, batch_first=True)), cross_entropy, EVEN),
    "encoder": (lambda: Reader(encoder()), cross_entropy, EVEN),
    "encoder, padded": (lambda: Reader(encoder()), cross_entropy, RAGGED),
    "GPT-2, tied": (gpt2, None, TEXT),
    "BERT": (bert, None, TEXT),
    "LoRA": (lora, None, TEXT),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_step_is_the_mean_of_each_records_own_clipped_gradient(kind, noiseless):
    make, loss, loader = CASES[kind]
    task = TorchTask(make, loss, sgd)
    first = task.initial(0)
    task.check(loader, NOISE)
    trained = task.train(copy.deepcopy(first), loader, private_context())

    module = task.to_module(first)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    expected = 0
    for batch in DataLoader(loader.dataset, collate_fn=loader.collate_fn):
        value = module(**batch).loss if loss is None else loss(module(batch[0]), batch[1])
        gradient = torch.cat([part.ravel() for part in torch.autograd.grad(value, parameters)])
        expected += gradient / max(gradient.norm() / NOISE.clip, 1) / len(loader.dataset)
    step = torch.cat([(first[name] - trained[name]).ravel() for name in first])
    assert expected.norm() > NOISE.clip / 10
    torch.testing.assert_close(step, expected, atol=2e-6, rtol=0)


def test_lora_learns_under_dp_sgd_with_adamw_and_peft_opens_the_file(tmp_path):
    task = TorchTask(lora, optimizer=lambda p: torch.optim.AdamW(p, lr=0.03), steps=3, keep_optimizer=True)
    loader = DataLoader(sentences(2) * 8, batch_size=8, collate_fn=for_language_model)
    before = task.evaluate(task.initial(0), loader)["loss"]
    noise = Noise(epsilon=50.0, clip=0.5)
    run = simeon.simulate(task, [loader] * 3, rounds=3, rule="mean", dp=noise, test=loader, folder=tmp_path)
    assert run.metrics["loss"] < before - 0.3
    torch.manual_seed(0)
    module = lora()
    outcome = peft.set_peft_model_state_dict(module, load_file(next(tmp_path.rglob("model.safetensors"))))
    assert not outcome.unexpected_keys
    assert module(**for_language_model(sentences(2))).loss.item() == pytest.approx(run.metrics["loss"], 1e-5)


def cox(risks, died):
    return -((risks - risks.logcumsumexp(0)) * (died > 0)).mean()


def cox_with_epsilon(risks, died):
    return -((risks - (risks.exp().cumsum(0) + 1e-4).log()) * (died > 0)).mean()


def contrastive(outputs, targets):
    return cross_entropy(outputs @ targets.T, torch.arange(len(outputs)))


class Centring(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0) / 2


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*table().tensors, strict=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"module": perceptron(nn.BatchNorm1d(4))}, r"BatchNorm.*layers 1.*GroupNorm"),
        ({"module": lambda: perceptron(Centring())}, "mixes records"),
        ({"module": lambda: perceptron(nn.Sequential(Centring(), nn.Dropout()))}, "mixes records"),
        ({"loss": cox}, "Cox or contrastive"),
        ({"loss": cox_with_epsilon}, "mixes records"),
        ({"loss": contrastive}, "Cox or contrastive"),
        ({"loss": lambda o, y: mse_loss(o, y) + cox(o, torch.ones_like(y))}, "mixes records"),
        ({"module": lambda: nn.Sequential(Centring(), nn.Linear(6, 1))}, "mixes records"),
        ({"module": lambda: torch.jit.script(nn.Linear(6, 1))}, "TorchScript"),
        ({"module": lambda: perceptron(torch.jit.trace(nn.Tanh(), torch.ones(1)))}, "TorchScript"),
        ({"module": nn.Linear(5, 1)}, "shapes cannot be multiplied"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS computes the loss again"),
        ({"optimizer": torch.optim.SparseAdam}, "dense gradients"),
        ({"data": Stream()}, "IterableDataset"),
        ({"data": DataLoader(table(), sampler=[0, 1, 2])}, "Subset"),
        ({"data": DataLoader(table(), sampler=RandomSampler(table(), num_samples=3))}, "Subset"),
        ({"data": DataLoader(table(), sampler=WeightedRandomSampler([1] * 12, 12))}, "weigh their losses"),
        ({"data": DataLoader(table(), batch_sampler=[[0, 1]])}, "plain batch_size"),
        ({"data": [(tokens, 0) for tokens in sentences()]}, "collate_fn that pads"),
    ],
)
def test_what_cannot_be_clipped_is_refused_at_no_cost(arguments, cause):
    settings = {"module": lambda: perceptron(nn.Tanh()), "loss": mse_loss, "data": table()} | arguments
    data = settings.pop("data")
    task = TorchTask(**settings)
    model = task.initial(0)
    with pytest.raises(simeon.SettingError, match=cause):
        task.check(data, NOISE)
    ledger = Ledger(NOISE, {})
    with pytest.raises(simeon.SettingError, match=cause):
        task.train(model, data, private_context(ledger))
    assert ledger.spent == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_class_weights_and_half_precision_are_not_taken_for_mixing(dtype):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0], dtype=dtype))
    task = TorchTask(lambda: Reader(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)).to(dtype), loss)
    for seed in range(5):
        task.initial(seed)
        task.check(EVEN, NOISE)


class Fussy(nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        if outputs.abs().max() > 100:
            raise ValueError("too large")
        return outputs


@pytest.mark.parametrize("weight", [0.0, 1e9, np.nan])
def test_the_coordinators_weights_bring_about_no_refusal_and_no_error(weight):
    task = TorchTask(Fussy(6, 1, bias=False), lambda outputs, _: outputs.square().mean())
    model = {name: tensor.fill_(weight) for name, tensor in task.initial(0).items()}
    context = private_context()
    task.train(model, table(), context)
    assert context.dp.charged


class Slotted:
    __slots__ = ("total",)


class Notes(list):
    pass


class Hoarding(nn.Module):
    """It keeps its records in every place that it has, and lets them all into the next gradient."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 1)
        self.frozen = nn.Parameter(torch.zeros(6), requires_grad=False)
        self.register_buffer("seen", torch.zeros(6))
        self.register_buffer("kept", torch.zeros(6))
        self.notes = {"sums": Notes(), "array": np.zeros(6, np.float32)}
        self.slotted = Slotted()

    def forward(self, inputs):
        past = (
            self.frozen + self.seen + self.kept + sum(self.notes["sums"]) + torch.tensor(self.notes["array"])
        )
        outputs = self.linear(inputs + past + getattr(self.slotted, "total", 0))
        total = inputs.sum(0)
        self.slotted.total = total
        self.frozen.data += total
        self.seen += total
        self.kept = self.kept + total
        self.notes["sums"].append(total)
        self.notes["array"] += total.numpy()
        self.linear.bias.data += total[0]
        return outputs


class HoardingLoss:
    total = 0.0

    def __call__(self, outputs, targets):
        loss = mse_loss(outputs + self.total, targets)
        self.total += targets.sum().item()
        return loss


def test_nothing_that_the_module_keeps_reaches_the_model_another_record_or_a_later_round(noiseless):
    task = TorchTask(Hoarding, HoardingLoss(), sgd, shared="seen", local="kept", steps=2)
    plain = TorchTask(lambda: nn.Linear(6, 1), mse_loss, sgd, steps=2)
    model = task.initial(0)
    task.train(model, table(), private_context())
    task.evaluate(model, table())
    trained = task.train(model, table(), private_context())
    expected = plain.train(plain.initial(0), table(), private_context())
    expected = {f"linear.{name}": tensor for name, tensor in expected.items()}
    torch.testing.assert_close(trained, expected | {"seen": torch.zeros(6), "kept": torch.zeros(6)})


def test_frozen_weights_are_not_copied(monkeypatch, noiseless):
    task = TorchTask(lora)
    model = task.initial(0)
    address = vars(torch._C)["_data_address"]
    addresses = set()
    forward = transformers.GPT2LMHeadModel.forward

    def watched(self, *arguments, **options):
        outputs = forward(self, *arguments, **options)
        addresses.add(tuple(address(p) for p in self.parameters() if not p.requires_grad))
        return outputs

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", watched)
    task.train(model, TEXT, private_context())
    task.train(model, TEXT, Context())
    task.evaluate(model, TEXT)
    assert len(addresses) == 1


def test_augmentation_does_not_follow_the_runs_seed(noiseless):
    draws = []

    def augment(rows):
        draws.append((np.random.random(), torch.rand(()).item()))
        return torch.utils.data.default_collate(rows)

    task = TorchTask(lambda: nn.Linear(6, 1), mse_loss)
    last_draws = []
    for _ in range(2):
        task.train(task.initial(0), DataLoader(table(), 12, collate_fn=augment), private_context())
        last_draws.append(draws[-1])
    assert all(first != second for first, second in zip(*last_draws, strict=True))


WEIGHTS = torch.tensor([1.0, 9.0])


def two_heads(outputs, targets):
    first = cross_entropy(outputs[:, :2], targets[:, 0], WEIGHTS)
    return first + nn.NLLLoss()(outputs[:, 2:].log_softmax(1), targets[:, 1])


def masked_means(outputs, targets):
    known = targets >= 0
    errors = (outputs[:, :2] - targets).square() * known
    return (errors.sum(0) / known.sum(0).clamp(min=1)).sum() + outputs.square().mean()


def partly_labelled(seed, rows=12):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, 6, generator=generator)
    missing = torch.rand(rows, 2, generator=generator) < 0.3
    return TensorDataset(inputs, (inputs[:, :2] > 0).long().masked_fill(missing, -100))


@pytest.mark.parametrize("loss", [two_heads, masked_means])
def test_means_with_different_denominators_are_not_taken_for_mixing(loss):
    task = TorchTask(lambda: nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 4)), loss)
    task.initial(0)
    for seed in range(8):
        task.check(partly_labelled(seed), NOISE)
    task.check(TensorDataset(torch.ones(4, 6), torch.full((4, 2), -100)), NOISE)


@pytest.mark.parametrize("method", ["ghost", "vmap", "alone"])
def test_class_weights_count_and_an_ignored_label_costs_only_its_own_head(method, noiseless):
    data = partly_labelled(0)
    module = nn.Sequential(nn.Linear(6, 4))
    hook = None if method == "ghost" else lambda module, batch: two_heads(module(batch[0]), batch[1])
    collate = (lambda rows: torch.utils.data.default_collate(rows)) if method == "alone" else None
    task = TorchTask(module, two_heads, sgd, forward=hook)
    noise = Noise(epsilon=50.0, clip=100.0)
    context = Context(dp=RecordPrivacy(noise, Ledger(noise, {}), rounds=1))
    trained = task.train(task.initial(0), DataLoader(data, 12, collate_fn=collate), context)

    inputs, targets = data.tensors
    outputs = module(inputs)
    total = cross_entropy(outputs[:, :2], targets[:, 0], WEIGHTS, reduction="sum")
    total += cross_entropy(outputs[:, 2:], targets[:, 1], reduction="sum")
    (total / 12).backward()
    torch.testing.assert_close(trained["0.weight"], module[0].weight - module[0].weight.grad)


def test_the_trial_runs_once_for_each_sites_data(monkeypatch):
    trials = []
    monkeypatch.setattr("simeon.tasks.pytorch.private.check_objective", lambda *_: trials.append(1))
    task = TorchTask(lambda: nn.Linear(6, 1), mse_loss)
    model = task.initial(0)
    for data in [table(), table()] * 2:
        task.train(model, data, private_context())
    assert len(trials) == 2
