"""Real processes: over gloo on the CPU, and over NCCL where there are two GPUs."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support.callbacks import build_callback_option, load_rank_record
from tests.support.runs import (
    TRANSFORMER_POLICY,
    TWO_RANKS,
    assert_bit_equal,
    assert_same_run,
    build_env_config,
    build_fit_arguments,
    read_episodes,
    read_results,
    read_scalars,
    run_evaluation,
    run_fit,
    run_subprocess,
    write_config,
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_concurrently(*calls):
    with ThreadPoolExecutor() as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def assert_ranks_agree(run="run"):
    first = load_rank_record(run, 0)
    second = load_rank_record(run, 1)
    assert not torch.equal(first["actions"][0], second["actions"][0])
    assert first["updates"] == second["updates"] > 0
    for key in ("first_weights", "weights"):
        assert_bit_equal(first[key], second[key])
    assert all(
        not torch.equal(first["weights"][name], weight) for name, weight in first["first_weights"].items()
    )
    assert {row["env"] for row in read_episodes(run)} == {0, 1}
    assert len({row["seed"] for row in read_episodes(run)}) == len(read_episodes(run))
    assert len(list(Path(run).glob("events.*"))) == 1


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_two_ranks_end_with_equal_weights_from_different_rollouts(precision, accelerator):
    # One validation episode, so that a rank gets none. The tests below check the same in float32.
    write_config(policy=TRANSFORMER_POLICY, total_steps=256, evaluation={"validation_episodes": 1})
    run_subprocess(
        *build_fit_arguments(
            *TWO_RANKS,
            accelerator,
            build_callback_option("RecordOnlineUpdates"),
            f"--trainer.precision={precision}",
        )
    )
    assert_ranks_agree()


def test_one_rank_and_two_give_the_same_gradients_and_metrics(accelerator):
    write_config(policy=TRANSFORMER_POLICY, num_envs=4, total_steps=64, batch_size=64)
    run_fit(build_callback_option("RecordOnlineUpdates"), accelerator, run="one")
    run_subprocess(
        *build_fit_arguments(*TWO_RANKS, accelerator, build_callback_option("RecordOnlineUpdates"), run="two")
    )
    assert read_episodes("one") == read_episodes("two")
    torch.testing.assert_close(
        load_rank_record("two")["gradients"], load_rank_record("one")["gradients"], atol=1e-5, rtol=1e-3
    )
    for tag in ("train/mean_return", "ppo/loss", "ppo/entropy", "ppo/explained_variance"):
        assert read_scalars(tag, "two") == pytest.approx(read_scalars(tag, "one"), abs=1e-4)


def test_evaluation_rows_are_the_same_for_one_rank_and_two(accelerator):
    run_fit(env=build_env_config("ColorEnv", {"longest": 9}))
    options = [
        "--model.evaluation.episodes=21",
        "--model.evaluation.greedy=false",
        "--model.evaluation.videos=2",
    ]
    expected = run_evaluation(accelerator, *options)
    Path("run/results.json").unlink()
    output = run_subprocess("test", "--ckpt_path=run/last.ckpt", *TWO_RANKS, accelerator, *options)
    assert read_results() == expected
    assert output.count("success rate") == 1 + len(expected["goals"])


def test_killed_run_on_three_ranks_resumes_bit_exactly():
    ranks = 3  # With two, the order in which gradients are summed would not show.
    sizes = {"num_envs": ranks, "rollout_steps": 96, "batch_size": 48, "total_steps": 288}
    write_config(
        env=build_env_config("ColorEnv", {"longest": 20}),
        policy=TRANSFORMER_POLICY,
        dropout_in_updates=True,
        **sizes,
    )
    devices = [f"--trainer.devices={ranks}", "--trainer.strategy=ddp"]
    run_subprocess(*build_fit_arguments(*devices, run="uninterrupted"))
    run_subprocess(
        *build_fit_arguments(*devices, build_callback_option("InterruptAtEpoch", epoch=1, kill=True)),
        expected_status=-9,
    )
    assert "Episodes restart" not in run_subprocess(*build_fit_arguments(*devices, "--ckpt_path=last"))
    assert_same_run("run", "uninterrupted")


def test_resume_on_another_number_of_ranks_restarts_episodes_and_logs_it():
    run_fit(total_steps=64)
    output = run_subprocess(*build_fit_arguments(*TWO_RANKS, "--ckpt_path=last", "--model.total_steps=128"))
    assert output.count("Episodes restart in 2 of 2 environments, because the number of ranks changed") == 1
    assert max(row["step"] for row in read_episodes()) > 64


def test_ranks_wait_for_a_rank_that_restarts_its_environment():
    write_config(
        env=build_env_config("FaultyEnv", {"fault": "hang", "fault_step": 40, "only_rank": 1}, step_timeout=3)
    )
    run_subprocess(*build_fit_arguments(*TWO_RANKS, build_callback_option("RecordOnlineUpdates")))
    assert [row["env"] for row in read_episodes() if row["ending"] == "crash"] == [1]
    assert_ranks_agree()


def test_all_ranks_stop_with_the_cause_after_max_restarts():
    write_config(
        env=build_env_config("FaultyEnv", {"fault": "exit", "fault_step": 1, "only_rank": 1}, max_restarts=1)
    )
    # The output ends only when no process holds it open.
    output = run_subprocess(*build_fit_arguments(*TWO_RANKS), expected_status=(1, -9))
    for part in ("error: rank 1, train environment 1", "exit status 7", "final output of the simulator"):
        assert part in output


def test_two_torchrun_nodes_train_and_test(accelerator):
    def run_on_two_nodes(*arguments):
        # A torchrun that hosts the store may exit before the other has read from it for the last time.
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)

        def create_node_command(gpu):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1"]
            torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}"]
            torchrun += ["--rdzv-conf=is_host=false", "-m", "pr2l"]
            options = ["--trainer.num_nodes=2", "--trainer.strategy=ddp", accelerator]
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": str(gpu)}
            return lambda: run_subprocess(*arguments, *options, program=torchrun, env=environment)

        run_concurrently(create_node_command(0), create_node_command(1))

    write_config()
    run_on_two_nodes(*build_fit_arguments(build_callback_option("RecordOnlineUpdates")))
    assert_ranks_agree()
    run_on_two_nodes("test", "--ckpt_path=run/last.ckpt")
    assert read_results()["rows"] == run_evaluation(accelerator)["rows"]


_SRUN = """#!/bin/bash
shift
for rank in 0 1; do
    SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$rank SLURM_NODEID=$rank SLURM_LOCALID=0 "$@" &
    tasks+=($!)
done
for task in "${tasks[@]}"; do wait "$task" || exit; done
"""


@pytest.mark.slow
def test_slurm_example_trains_and_tests_with_slurm_variables():
    write_config()
    Path("srun").write_text(_SRUN)
    Path("srun").chmod(0o755)
    job = {
        "NNODES": 2,
        "NTASKS": 2,
        "NTASKS_PER_NODE": 1,
        "JOB_ID": 1,
        "JOB_NAME": "pr2l",
        "NODELIST": "127.0.0.1",
    }
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in job.items()}
    environment["PATH"] = os.pathsep.join(
        [str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    environment |= {"MASTER_PORT": str(find_free_port()), "CUDA_VISIBLE_DEVICES": ""}
    script = Path(__file__).parents[2] / "scripts/slurm_example.sh"
    run_subprocess(
        "run.yaml",
        "run",
        build_callback_option("RecordOnlineUpdates"),
        program=[script],
        env=environment,
        stdin=subprocess.DEVNULL,
    )
    assert_ranks_agree()
    assert read_results()["episodes"] == 20
