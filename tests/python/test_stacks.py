"""With the real megatron-core and DeepSpeed, from the folder that STACKS names."""

import itertools
import os
import signal

import pytest
from framework_jobs import files, records
from jobs import WORKERS, forked, launch

STACKS = os.environ.get("STACKS")
pytestmark = pytest.mark.skipif(not STACKS, reason="scripts/test-stacks runs these")

# Megatron would compile its small fusions in every process.
EAGER = {"TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
ON_HOST = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return forked(tmp_path_factory.mktemp("stacks"), "stacks.py", [STACKS], EAGER | ON_HOST)


@pytest.mark.parametrize("mesh", ["tp2 pp2", "tp2 pp4 virtual", "tp2 cp2 ep2", "tp-pp-dp"])
def test_megatron_and_deepspeed_find_the_groups_that_mpu_has(outcomes, mesh):
    statuses, reports = outcomes[mesh].values()
    assert statuses == [0] * 8
    assert [each["compared"] >= 45 for each in reports] == [True] * 8


def test_they_still_do_after_a_resize(outcomes):
    statuses, reports = outcomes["resized"].values()
    assert statuses == [0, -signal.SIGKILL] + [0] * 6
    assert reports == [{"worlds": [8, 4, 4]}] * 4


def test_a_mesh_is_read_from_deepspeeds_pipeline_grid(outcomes):
    assert outcomes["grid"] == {"statuses": [0] * 8, "reports": [{"same": True}] * 8}


def test_an_unpatched_model_gets_as_far_as_its_attention(outcomes):
    statuses, (first, second) = outcomes["model"].values()
    assert statuses == [0, 0] and first == second
    assert first["split"] and any(first["gradient"])
    assert any(word in first["stops"].lower() for word in ("cuda", "nvidia"))


def test_the_adapter_says_what_it_cannot_do(outcomes):
    assert outcomes["refusals"] == {"statuses": [0], "reports": [{"refused": 8}]}


@pytest.fixture
def gpt(device, tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())
    variables = EAGER | (ON_HOST if device == "cpu" else {})

    def train(ranks, arguments, **settings):
        program = WORKERS / "gpt.py", *arguments.split()
        return launch(
            next(folders), ranks, *program, variables=variables, packages=[STACKS], **settings
        )

    return train


def by_coordinates(outcome):
    return {(each["coordinates"], each["bits"]) for each in outcome.reports}


def assert_like_megatron(outcome, rel, difference):
    for report in outcome.reports:
        assert len(report["theirs"]["rows"]) == 8
        for ours, theirs in zip(report["rows"], report["theirs"]["rows"], strict=True):
            assert ours[:3] == [*theirs[:2], pytest.approx(theirs[2], rel=rel)]
        assert report["theirs"]["difference"] < difference


def test_gpt_ends_on_the_fault_free_bits_after_a_replacement(gpt, device):
    arguments = "--type bfloat16 --dropout 0.1"
    faults = ["abort@rank=0,step=2,point=vote", "kill@rank=1,step=4,op=reduce_scatter"]
    killed = gpt(2, arguments, inject=faults, strategies="retry,recover", flags=["--spares", 1])
    fault_free = gpt(2, arguments)
    assert killed.only("layout") == "parameters_and_gradients"
    assert killed.only("early_buckets") > 1
    assert (killed.only("late_gathers") > 1) == (device == "cuda")
    assert killed.only("rows") == fault_free.only("rows")
    assert killed.only("bits") == fault_free.only("bits")


def test_gpt_with_tensor_parallelism_trains_as_with_megatrons_optimizer(gpt):
    fault = "kill@rank=0,step=3,op=all_reduce,group=tp"
    outcome = gpt(4, "--tp 2 --compare", inject=[fault], flags=["--max-restarts", 0])
    assert outcome.only("worlds") == [4] * 2 + [2] * 6
    assert_like_megatron(outcome, 1e-4, 1e-4)
    # Two rows of the position embedding have no gradient, and a few sums cancel by chance.
    for rows in (outcome.only("rows"), outcome.reports[0]["theirs"]["rows"]):
        assert all(64 <= zeros < 96 for *_, zeros in rows)


def test_gpt_in_a_pipeline_keeps_its_bits_through_a_shrink_in_exact_mode(gpt):
    arguments = "--pp 2 --exact --dropout 0.1"
    faults = ["abort@rank=2,step=1,op=all_reduce,group=embedding"]  # As the embeddings are tied.
    faults += ["kill@rank=1,step=5,op=reduce_scatter"]
    shrunk = gpt(4, arguments, inject=faults, flags=["--max-restarts", 0])
    small = gpt(2, arguments)
    assert shrunk.only("worlds") == [4] * 4 + [2] * 4
    assert shrunk.only("rows") == small.only("rows")
    assert by_coordinates(shrunk) == by_coordinates(small)


def test_gpt_with_experts_and_a_per_token_loss_trains_as_with_megatrons_optimizer(gpt):
    fault = "kill@rank=3,step=3,op=reduce_scatter,group=expert_dp"
    outcome = gpt(4, "--ep 2 --per-token --compare", inject=[fault], flags=["--max-restarts", 0])
    assert outcome.only("layout") == "dense_and_expert"
    assert outcome.only("worlds") == [4] * 2 + [2] * 6
    assert_like_megatron(outcome, 1e-4, 1e-4)


def test_gpt_grows_again_and_the_newcomers_get_the_routers_biases(gpt):
    outcome = gpt(
        4,
        "--ep 2 --type bfloat16 --expert-bias --until-grown",
        inject=["kill@rank=3,step=3,op=all_gather"],
        strategies="retry,elastic-training",
        flags=["--spares", 1, "--max-restarts", 0],
    )
    assert [world for world, _ in itertools.groupby(outcome.only("worlds"))] == [4, 2, 4]
    assert len(outcome.reports) == 4 and len(by_coordinates(outcome)) == 2
    assert any(outcome.only("biases")[0])


def test_gpt_with_loss_scaling_and_uneven_shares_trains_as_with_megatrons_optimizer(gpt):
    fault = "kill@rank=1,step=8,point=vote"
    outcome = gpt(4, "--type float16 --compare", inject=[fault], flags=["--max-restarts", 0])
    assert outcome.only("worlds") == [4] * 7 + [3]
    assert [row[:2] for row in outcome.only("rows")[:2]] == [[True, 4096], [False, 2048]]
    assert_like_megatron(outcome, 0.02, 0.005)


@pytest.mark.parametrize(("stage", "precision"), [(1, "float32"), (2, "bfloat16")])
def test_deepspeeds_engine_ends_on_gloos_bits_through_faults(tmp_path, stage, precision):
    settings = {"packages": [STACKS], "variables": EAGER | ON_HOST}
    worker = WORKERS / "zero.py"
    stock = launch(tmp_path / "stock", 2, worker, "gloo", stage, precision, **settings)
    faults = [
        "abort@rank=0,step=2,op=all_reduce",  # While gradients are reduced.
        "abort@rank=1,step=3,point=vote",
        "abort@rank=1,step=4,op=all_gather",  # In the update.
        "kill@rank=0,step=6,op=all_gather",
    ]
    outcome = launch(
        tmp_path / "faults", 2, worker, "regroup", stage, precision, inject=faults, **settings
    )
    assert outcome.only("bits") == stock.only("bits")


@pytest.mark.parametrize("stage", [1, 2])
def test_zero_under_the_trainer_ends_on_gloos_bits_through_faults(tmp_path, stage):
    settings = {"packages": [STACKS], "variables": EAGER | ON_HOST}
    worker = WORKERS / "zero_trainer.py"
    stock = launch(tmp_path / "stock", 2, worker, stage, **settings)
    faults = ["abort@rank=1,step=2,op=all_gather", "kill@rank=0,step=5,point=vote"]
    outcome = launch(
        tmp_path / "faults", 2, "-m", "regroup.auto", worker, stage, inject=faults, **settings
    )
    assert outcome.only("bits") == stock.only("bits")
    assert records(tmp_path / "faults") == records(tmp_path / "stock")
    assert files(tmp_path / "faults/out") == files(tmp_path / "stock/out")
