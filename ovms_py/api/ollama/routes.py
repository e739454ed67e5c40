"""Ollama's routes, which lie under /api."""

from fastapi import APIRouter

from ovms_py.api import shapes
from ovms_py.api.ollama import chat, described, embed, generate, models

router = APIRouter(prefix="/api", responses=shapes.failures(described.OllamaError))
for _module in (chat, generate, embed, models):
    router.include_router(_module.router)
