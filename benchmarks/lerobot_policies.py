"""Small policies for LeRobot's Push-T and ALOHA. Their weights are random, and their actions span the workspace."""

import torch
from lerobot.configs.types import FeatureType
from lerobot.envs import make_env, make_env_pre_post_processors
from lerobot.envs.factory import descriptor_features
from lerobot.policies import ACTConfig, DiffusionConfig, make_policy, make_pre_post_processors

_SMALL = {
    "act": (
        ACTConfig,
        {"dim_model": 64, "dim_feedforward": 128, "n_heads": 2, "n_encoder_layers": 1, "use_vae": False},
    ),
    "diffusion": (
        DiffusionConfig,
        {"down_dims": (16, 32), "noise_scheduler_type": "DDIM", "num_inference_steps": 3, "horizon": 16},
    ),
}


def vector_env(env_config, count, in_processes=False):
    (suite,) = make_env(env_config, count, in_processes).values()
    return suite[0]


def small_policy(kind, env_config, **settings):
    """The policy and its two processors."""
    envs = vector_env(env_config, 1)
    env_config.features = descriptor_features(envs.descriptor)
    env_config.features_map = {key: key for key in env_config.features}
    envs.close()
    torch.manual_seed(0)
    config_class, small = _SMALL[kind]
    policy = make_policy(
        config_class(device="cpu", pretrained_backbone_weights=None, **small, **settings), env_cfg=env_config
    )
    middle, spread = (256.0, 150.0) if env_config.type == "pusht" else (0.0, 0.2)
    statistics = {}
    for key, feature in {**policy.config.input_features, **policy.config.output_features}.items():
        is_image = feature.type is FeatureType.VISUAL
        mean, std = (
            torch.full((3, 1, 1) if is_image else feature.shape, one)
            for one in ((0.5, 0.25) if is_image else (middle, spread))
        )
        statistics[key] = {"mean": mean, "std": std, "min": mean - std, "max": mean + std}
    return policy.eval(), *make_pre_post_processors(policy.config, dataset_stats=statistics)


def lerobots_arguments(env_config, policy, preprocessor, postprocessor):
    """Those of its `rollout` and `eval_policy`, after the env."""
    return policy, *make_env_pre_post_processors(env_config, policy.config), preprocessor, postprocessor
