"""The libraries that generate, behind one interface."""

from rayrl.imports import quick_imports
from rayrl.models.chat import Chat
from rayrl.models.source import load_model_config

from .base import Engine, EngineSpec


async def create_engine(spec: EngineSpec, chat: Chat) -> Engine:
    if spec.rollout.engine == "vllm":
        with quick_imports(for_good=True):
            from .vllm_engine import VllmEngine

        return VllmEngine(spec, load_model_config(spec.model), chat)
    from .transformers_engine import TransformersEngine

    return TransformersEngine(spec, chat)
