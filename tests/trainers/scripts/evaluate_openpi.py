"""openpi's own client and chunk broker, against a stand-in for its server that drops one connection."""

import pickle
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
from openpi_client import msgpack_numpy
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.sync.server import serve

import simd_client

requests = []


def answer(connection):
    connection.send(msgpack_numpy.packb({}))
    for message in connection:
        requests.append(None)
        if len(requests) == 30 and sys.argv[1] == "simd":
            return
        speed = msgpack_numpy.unpackb(message)[2]
        connection.send(msgpack_numpy.packb({"actions": np.linspace(-speed, speed / 2, 5, dtype=np.float32)[:, None]}))


def make_policy():
    return ActionChunkBroker(WebsocketClientPolicy("127.0.0.1", server.socket.getsockname()[1]), action_horizon=5)


server = serve(answer, "127.0.0.1", 0)
threading.Thread(target=server.serve_forever, daemon=True).start()
if sys.argv[1] == "local":
    env, policy, rewards = gymnasium.make("Pendulum-v1"), make_policy(), []
    for seed in range(24):
        policy.reset()
        observation, total = env.reset(seed=seed)[0], 0.0
        for _ in range(23):
            observation, reward, *_ = env.step(policy.infer(observation)["actions"])
            total += float(reward)
        rewards.append(total)
else:
    report = simd_client.evaluate(
        simd_client.per_episode(make_policy, concurrency=4), ["Pendulum-v1"], 24, max_steps=23
    )
    assert sum(episode["attempts"] for episode in report.episodes) == 25
    rewards = [episode["reward"] for episode in report.episodes]
Path("results.pickle").write_bytes(pickle.dumps(rewards))
server.shutdown()
