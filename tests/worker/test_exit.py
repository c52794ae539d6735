"""A worker lets go of its envs before the interpreter ends, as a script does."""

import probes


def test_pymunks_finalizers_run_while_they_still_can(daemon):
    """As gym-pusht's do. Later, they call into a cffi that is gone, and the process dies of SIGSEGV."""

    def build():
        import pymunk

        env = probes.Counter()
        env.space, body = pymunk.Space(), pymunk.Body(1, 1)
        env.space.add(body, pymunk.Circle(body, 1))
        env.space.add_collision_handler(0, 0).post_solve = env.echo
        return env

    with daemon.make(build) as env:
        env.reset()
    ending = daemon.admin.instance(env.instance_id)["last_exit"]
    assert (ending["code"], ending["log_tail"]) == (0, "")
