"""What a private network costs, and Gazebo's step rate: python -m benchmarks.programs [GAZEBO_CONDA_ENV]"""

import statistics
import sys
import time

import simd
import simd_client
from examples.gazebo.train import pointer


def rate(envs, seconds):
    envs.reset(seed=0)
    actions, began, steps = envs.action_space.sample(), time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        envs.step(actions)
        steps += envs.num_envs
    return steps / (time.perf_counter() - began)


def start_and_rate(is_private, keywords):
    began = time.perf_counter()
    with simd_client.make_vec({"id": "CartPole-v1", "private_network": is_private}, 1, **keywords) as envs:
        return time.perf_counter() - began, rate(envs, 0.2)


def main():
    with simd.local() as daemon:
        keywords = {"address": daemon.address, "token": daemon.token}
        rounds = [[start_and_rate(is_private, keywords) for is_private in (False, True)] for _ in range(21)][1:]
        added = statistics.median(private[0] - shared[0] for shared, private in rounds)
        ratio = statistics.median(private[1] / shared[1] for shared, private in rounds)
        print(f"A private network adds {added * 1000:.0f} ms to a start, and steps at {ratio:.2f} of the rate without")
        for count in (1, 2, 4) if sys.argv[1:] else ():
            with simd_client.make_vec(pointer(sys.argv[1]), count, **keywords) as envs:
                print(f"{count} x Gazebo: {statistics.median(rate(envs, 3) for _ in range(3)):.0f} steps a second")


if __name__ == "__main__":
    main()
