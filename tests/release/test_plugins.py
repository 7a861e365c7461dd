"""Plug-ins that were written for a release give the results that they gave there.

The reward files for solutions and for critiques also run in the resumed run of `test_stored_files.py`.
"""

from tests.release.cases import repeat_case


def test_a_reward_an_environment_an_advantage_and_an_objective_train_a_converted_folder(workspace):
    repeat_case(workspace, "train_plugins")


def test_a_dialogue_is_evaluated_beside_a_runs_earlier_evaluation(release, workspace):
    repeat_case(workspace, "evaluate_dialogue")
    earlier = "runs/critic/eval/1/results.json"
    assert (workspace / earlier).read_bytes() == (release / earlier).read_bytes()


def test_tools_run_and_a_corpus_index_gives_the_same_search_results(workspace):
    repeat_case(workspace, "evaluate_tools")
