"""The conformance set: of the tests that take a `transport`, those that run over gRPC too.

All that lies above a transport is the same code on both, so the others run on the local one alone. A test belongs here
if it exercises the stream or the gateway in a way that no other does. `--all-transports` runs every one on both.
"""

import re

from tests.support.daemon import ROOT

CONFORMANCE = {
    # Data
    "test_every_kind_of_space_carries_its_values",
    "test_observations_are_never_aliased_and_can_be_edited",
    "test_huge_messages_arrive_intact_and_one_over_the_cap_names_the_setting",
    "test_large_observations_are_fresh_copies",
    "test_camera_frames_keep_their_envs_and_their_order",
    "test_last_observations_and_success_flags_survive_uneven_episodes",
    "test_thousands_of_envs_are_one_instance_with_the_simulators_own_data",
    "test_objects_cross_whole_in_both_directions",
    "test_attributes_are_read_written_and_called_by_dotted_path",
    "test_prints_and_warnings_are_marked_with_the_envs_index",
    "test_an_envs_exception_arrives_whole_and_the_episode_goes_on",
    # Order
    "test_any_sequence_of_calls_and_faults_gives_the_local_results",
    "test_a_slow_env_holds_nobody_up",
    "test_a_reset_discards_results_that_are_on_their_way",
    "test_recv_returns_what_is_ready_at_its_timeout_and_keeps_the_rest",
    "test_threads_that_call_at_once_each_get_their_own_answer",
    "test_no_late_result_is_taken_for_the_next_calls",
    # Losses
    "test_a_segfault_is_explained_and_a_reset_mends_it",
    "test_a_loss_takes_the_envs_of_one_process_and_names_the_one_that_ran",
    "test_a_crash_in_an_automatic_reset_does_not_lose_the_last_step",
    "test_a_worker_that_stops_just_after_an_episodes_end_does_not_give_that_end_again",
    "test_a_draw_from_the_envs_generator_survives_a_recycle",
    "test_an_operators_restart_and_kill_reach_the_client",
    # The client's process
    "test_ctrl_c_at_any_moment_never_shifts_results",
    "test_close_ends_a_call_that_hangs_on_another_thread",
    "test_nothing_spins_while_idle",
    "test_a_client_on_python_38_with_numpy_1_and_gymnasium_029",
    # Access
    "test_an_operators_instance_takes_one_client_at_a_time_and_outlives_each",
    "test_a_dead_client_and_one_that_is_cut_off_both_lose_their_leases",
    "test_the_same_user_needs_no_token_and_others_cannot_read_it",
    "test_nothing_else_can_be_read_written_or_called",
    "test_an_env_runs_over_tls",
    "test_the_token_is_in_no_worker_environment_command_line_log_or_answer",
}
WHOLE_FILES = {"test_forks.py"}


def test_each_test_of_the_set_exists():
    files = list(ROOT.glob("tests/**/test_*.py"))
    names = {name for file in files for name in re.findall(r"^def (test_\w+)", file.read_text("utf-8"), re.MULTILINE)}
    assert not CONFORMANCE - names and not WHOLE_FILES - {file.name for file in files}
