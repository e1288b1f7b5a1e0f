"""Each way of clipping keeps to its bound, whatever weights or updates it is given."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import simeon
from simeon.aggregation.rules.averages import Mean
from simeon.privacy import Ledger, Noise, Privacy, PrivateSGD
from simeon.privacy.committee import bounds
from simeon.privacy.compression import sign_extend
from simeon.privacy.dp import randomness, records, updates
from simeon.privacy.dp.clipping import Clipper
from simeon.privacy.dp.datasets import DatasetRecords, TensorRecords
from simeon.privacy.dp.sgd import CrossEntropy
from simeon.privacy.protocol import Contribution, Session
from simeon.privacy.summation import TAIL, Summation
from simeon.tasks.pytorch.objective import UserObjective

WIDTH, CLASSES = 36, 5


class Positions(nn.Module):
    """Its position embedding is shared by all of a batch's records."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 8)
        self.place = nn.Embedding(6, 8)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, inputs):
        return self.head((self.inner(inputs.view(-1, 6, 6)) + self.place(torch.arange(6))).tanh().mean(1))


class Asserting(nn.Module):
    """It raises for some records, and the weights decide which."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, 16)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, inputs):
        hidden = self.inner(inputs)
        if hidden.max() > 1e10:
            raise ValueError("too large")
        return self.head(hidden.relu())


class Remembering(Asserting):
    """Its buffer would carry one record into the gradients of all later ones."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(16))

    def forward(self, inputs):
        hidden = self.inner(inputs)
        scores = self.head(hidden + self.seen)
        self.seen += 100 * hidden.detach().sum(0)
        return scores


class Centring(Asserting):
    """It keeps records in plain attributes."""

    def __init__(self):
        super().__init__()
        self.history = []
        self.total = torch.zeros(16)

    def forward(self, inputs):
        hidden = self.inner(inputs)
        scores = self.head(hidden - self.total - sum(self.history))
        self.history.append(hidden.detach().sum(0))
        self.total += 100 * hidden.detach().sum(0)
        return scores


class Squeezing(Asserting):
    def forward(self, inputs):
        return self.head(self.inner(inputs)[..., None].squeeze())


class Checkpointed(Asserting):
    def forward(self, inputs):
        return checkpoint(self.head, self.inner(inputs), use_reentrant=True)


def layers():
    return nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, CLASSES)


NETWORKS = {
    "ghost": lambda: nn.Sequential(nn.Flatten(), *layers()),
    "ghost, one hidden layer": lambda: nn.Sequential(nn.Flatten(), *layers()[:2], nn.Linear(32, CLASSES)),
    "ghost in float64": lambda: nn.Sequential(nn.Flatten(), *layers()).double(),
    "ghost, of vectors": lambda: nn.Sequential(*layers()),
    "formed": lambda: nn.Sequential(nn.Identity(), *layers()),
    "formed in bfloat16": lambda: nn.Sequential(nn.Identity(), *layers()).bfloat16(),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 6, 6)),
        nn.Conv2d(1, 4, 3),
        nn.GroupNorm(2, 4),
        nn.Flatten(),
        nn.Linear(64, CLASSES),
    ),
    "positions": Positions,
    "asserting": Asserting,
    "remembering": Remembering,
    "centring": Centring,
    "squeezing": Squeezing,
    "checkpointed": Checkpointed,
}


@torch.no_grad()
def craft(network, random):
    """Give each tensor a scale from anywhere in its range; make some cancel, and a few not finite."""
    for parameter in network.parameters():
        values = random.normal(size=parameter.shape)
        if random.random() < 0.5:  # equal rows cancel in the backward pass, and equal columns going forward
            values = np.broadcast_to(values.mean(random.integers(values.ndim), keepdims=True), values.shape)
        reach = 160 if parameter.dtype == torch.float64 else 22
        values = values * 10.0 ** random.choice([0, random.uniform(-reach, reach)])
        if random.random() < 0.05:
            values.flat[0] = random.choice([np.nan, np.inf, 3e38])
        parameter.copy_(torch.tensor(values))


def classifier_clipper(network, inputs, labels, clip, **options):
    return Clipper(CrossEntropy(network), TensorRecords(inputs, labels), clip, **options)


def clipped_sum(clipper, rows):
    totals = [torch.zeros(parameter.shape, dtype=torch.float64) for parameter in clipper.parameters]
    clipper.add(list(map(int, rows)), totals)
    return torch.cat([total.ravel() for total in totals])


@pytest.mark.parametrize("kind", NETWORKS)
def test_one_record_moves_the_sum_by_the_clip_norm_at_most_under_any_weights(kind, random):
    moves = []
    for _ in range(60):
        network = NETWORKS[kind]()
        clip = 10.0 ** random.integers(-6, 2)
        count = random.choice([1, 2, 3, 5, 8, 16, 17, 33])
        inputs = torch.tensor(random.normal(size=(count, WIDTH))).to(next(network.parameters()))
        labels = torch.tensor(random.integers(CLASSES, size=count))
        clipper = classifier_clipper(network, inputs, labels, clip, batch_size=8)
        craft(network, random)
        others = np.delete(np.arange(count), random.integers(count))
        change = clipped_sum(clipper, range(count)) - clipped_sum(clipper, others)
        moves.append(float(change.norm()) / clip)
    assert 0.999 < np.max(moves) <= 1


class Pooling(nn.Module):
    """It pools over the padding too, and renormalises a frozen embedding wherever a record has been."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, WIDTH, max_norm=1.0).requires_grad_(False)
        self.inner = nn.Linear(WIDTH, 8)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, tokens):
        return self.head(self.inner(self.words(tokens) + self.words.weight.mean(0)).mean(1))


def padded(items):
    tokens = pad_sequence([item["tokens"] for item in items], batch_first=True)
    return {"tokens": tokens, "labels": torch.stack([item["labels"] for item in items])}


def centred_loss(outputs, targets):
    """Each record's term depends on all the others in its batch."""
    return (outputs - outputs.mean() / 2 - targets).square().sum()


def user_case(kind, random):
    """Return a network and a loader of 18 records, of which one cannot be read."""
    targets = torch.tensor(random.normal(size=(17, CLASSES)), dtype=torch.float32)
    inputs = torch.tensor(random.normal(size=(17, WIDTH)), dtype=torch.float32)
    if kind == "alone":
        tokens = [torch.tensor(random.integers(9, size=random.integers(1, 9))) for _ in targets]
        items = [{"tokens": row, "labels": target} for row, target in zip(tokens, targets, strict=True)]
        return Pooling(), DataLoader([*items, None], 8, collate_fn=padded)
    if kind == "vmap":
        items = [{"input": row, "labels": target} for row, target in zip(inputs, targets, strict=True)]
    else:
        items = list(zip(inputs, targets, strict=True))
    return nn.Sequential(*layers()), DataLoader([*items, None], 8)


@pytest.mark.parametrize("kind", ["ghost", "vmap", "alone"])
def test_the_bound_holds_for_a_users_own_loss_batches_and_padding(kind, random):
    cpu = torch.device("cpu")
    moves = []
    for _ in range(30):
        network, loader = user_case(kind, random)
        craft(network, random)
        clip = 10.0 ** random.integers(-6, 2)
        objective = UserObjective(network, centred_loss, None, cpu)
        clipper = Clipper(objective, DatasetRecords(loader, cpu), clip, batch_size=8)
        assert clipper.method == kind
        rows = random.permutation(18)[: random.choice([1, 2, 5, 17, 18])]
        change = clipped_sum(clipper, rows) - clipped_sum(
            clipper, np.delete(rows, random.integers(len(rows)))
        )
        moves.append(float(change.norm()) / clip)
    assert 0.999 < np.max(moves) <= 1


def test_the_bound_holds_for_gradients_that_a_task_computes_itself(random, monkeypatch):
    monkeypatch.setattr(records, "calibrate", lambda *_: 1e-300)
    monkeypatch.setattr(Ledger, "charge", lambda *_: None)
    noise = Noise(epsilon=1.0, clip=0.1)

    def summed(values):
        def per_record(rows):
            if (values[rows] == 7).any():
                raise ValueError("a record's fault")
            width = 3 if (values[rows] == 8).any() else 4
            return {"w": values[rows, :width] + values[rows].sum(), "b": values[rows, 0]}

        dp = records.RecordPrivacy(noise, Ledger(noise, {}), 1)
        [gradient] = dp.gradients(per_record, records=len(values), batch_size=len(values), steps=1)
        return np.append(gradient["w"], gradient["b"]) * len(values)

    others = random.normal(size=(5, 4))
    odd_values = [7, 8, np.nan, np.inf, 1e200, 1e100, 1e-200, 1]
    moves = [np.linalg.norm(summed(np.vstack([others, [odd] * 4])) - summed(others)) for odd in odd_values]
    np.testing.assert_allclose(moves, [0, 0, 0, 0, 0, 0.1, 0, 0.1], atol=2e-6)
    assert max(moves) <= 0.1


def test_weights_that_cancel_in_one_backward_pass_and_not_in_another(random):
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    with torch.no_grad():
        network[1].weight.copy_(1e-20 * torch.tensor(random.normal(size=(32, 64))))
        network[1].bias.fill_(-1e-19)
        network[3].weight.fill_(1.2345678e13)
        network[3].bias.copy_(200 * torch.eye(10)[0])
    inputs = torch.tensor(random.normal(size=(60, 64)), dtype=torch.float32)
    labels = torch.arange(60) % 10
    clipper = classifier_clipper(network, inputs, labels, 1.0)
    sums = torch.stack([clipped_sum(clipper, range(count)) for count in range(61)])
    assert 0.999 < sums.diff(dim=0).norm(dim=1).max() <= 1


@pytest.mark.parametrize("kind", ["ghost", "convolution", "positions", "asserting", "squeezing"])
def test_with_ordinary_weights_the_sum_is_that_of_each_records_own_gradient(kind):
    torch.manual_seed(0)
    network = NETWORKS[kind]()
    next(network.parameters()).requires_grad_(False)
    inputs = torch.randn(6, WIDTH)  # as many as there are positions, so that a mix-up would fit
    labels = torch.arange(6) % CLASSES
    clipper = classifier_clipper(network, inputs, labels, 0.5, batch_size=6)
    expected = 0
    for record, label in zip(inputs, labels, strict=True):
        loss = nn.functional.cross_entropy(network(record.expand(2, -1))[:1], label[None])
        gradient = torch.cat([part.ravel() for part in torch.autograd.grad(loss, clipper.parameters)])
        expected += gradient.double() / max(gradient.norm() / 0.5, 1)
    torch.testing.assert_close(clipped_sum(clipper, range(6)), expected, atol=1e-4, rtol=0)


def test_a_record_that_the_network_cannot_take_disturbs_no_other():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 2))
    tokens = torch.randint(9, (5, 3))
    labels = torch.arange(5) % 2
    tokens[4, 0] = -1
    clipper = classifier_clipper(network, tokens, labels, 1.0)
    others = clipped_sum(clipper, range(4))
    torch.testing.assert_close(clipped_sum(clipper, range(5)), others, atol=1e-6, rtol=0)


def test_a_network_that_raises_only_under_some_dropout_masks_never_lets_the_error_out():
    network = nn.Sequential(nn.Dropout(), Asserting())
    nn.init.constant_(network[1].inner.weight, 1e11)
    clipper = classifier_clipper(network, torch.eye(WIDTH)[:1], torch.zeros(1, dtype=torch.long), 1.0)
    torch.manual_seed(0)
    sums = [clipped_sum(clipper, [0]) for _ in range(30)]
    assert {bool(total.any()) for total in sums} == {True, False}


def trainer(epsilon=50.0):
    noise = Noise(epsilon=epsilon)
    ledger = Ledger(noise, {})
    return PrivateSGD(noise, ledger, rounds=1, batch_size=50, learning_rate=1.0, epochs=3), ledger


class Tokens(nn.Module):
    def __init__(self, mixer, **embedding):
        super().__init__()
        self.words = nn.Embedding(20, 8, **embedding)
        self.places = nn.Embedding(6, 8)
        self.mixer = mixer
        self.head = nn.Linear(8, 2)

    def forward(self, tokens):
        hidden = self.mixer(self.words(tokens) + self.places(torch.arange(6)[None]))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


@pytest.mark.parametrize(
    "mixer",
    [
        nn.Identity,
        lambda: nn.LSTM(8, 8, batch_first=True),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    ],
)
def test_token_ids_and_position_embeddings_train(mixer):
    torch.manual_seed(0)
    network = Tokens(mixer())
    labels = torch.arange(200) % 2
    tokens = labels[:, None].repeat(1, 6)
    trainer()[0].train(network, tokens, labels)
    scores = network.eval()(tokens)
    margins = scores[:, 1] - scores[:, 0]
    assert margins[1] > margins[0] + 0.3


def test_an_embedding_that_renormalises_itself_does_not_show_which_tokens_were_seen():
    network = Tokens(nn.Identity(), max_norm=1.0)
    nn.init.constant_(network.words.weight, 1000.0)
    trainer()[0].train(network, torch.full((50, 6), 7), torch.zeros(50, dtype=torch.long))
    assert network.words.weight.min() > 990


@pytest.mark.parametrize(
    ("inputs", "label", "reason"),
    [
        (torch.zeros(9, 5, dtype=torch.long), 0, "on made-up records"),
        (torch.zeros(9, 6), 0, "on made-up records"),
        (torch.full((9, 6), 20), 0, "token ids must be under 20"),
        (torch.full((9, 6), 3), 2, "from 0 to 1"),
    ],
)
def test_what_cannot_be_trained_is_refused_at_no_cost(inputs, label, reason):
    own, ledger = trainer()
    with pytest.raises(simeon.SettingError, match=reason):
        own.train(Tokens(nn.Identity()), inputs, torch.full((9,), label))
    assert ledger.spent == 0


def test_dropout_does_not_follow_torchs_seed(monkeypatch):
    monkeypatch.setattr(records, "secret_random", lambda: np.random.default_rng(0))
    trained = []
    for _ in range(2):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(30, 2))
        trainer()[0].train(network, torch.ones(50, 30), torch.arange(50) % 2)
        trained.append(network[2].weight)
    assert not torch.equal(*trained)


def hostile_updates(random):
    for dtype in (np.float32, np.float64):
        info = np.finfo(dtype)
        for scale in (info.smallest_subnormal, info.tiny, 1e-20, 1, 1e14, 1e20, info.max, np.inf, np.nan):
            for values in (random.uniform(-1, 1, 500), np.ones(500), np.append(1, np.full(499, 1e-4))):
                yield (values * scale).astype(dtype)


@pytest.mark.parametrize("clip", [1e-12, 1.0, 1e12])
def test_an_update_keeps_to_its_bound_whatever_it_holds(clip, random, monkeypatch):
    monkeypatch.setattr(randomness, "skellam", lambda _, count: np.zeros(count, np.int64))
    noise = Noise(level="distributed", epsilon=5.0, clip=clip)
    settings = [{}, {"bits": 8}, {"dp": noise}, {"dp": noise, "bits": 16}]
    sums = [Summation(Session(Privacy(mode="masked", **own), Mean(), 5), 500, 5, clip, 1) for own in settings]
    for update in hostile_updates(random):
        assert np.linalg.norm(updates.bounded(update, noise, 1).astype(float)) <= clip * (1 + 1e-6)
        assert np.linalg.norm(bounds.encode(update, clip).astype(float)) <= bounds.NORM
        for summation in sums:
            numbers = sign_extend(summation.encode(Contribution(update), "a")[:-TAIL], summation.bits)
            assert np.linalg.norm(numbers.astype(float)) <= 1.000001 * clip * summation.scale + 500**0.5
