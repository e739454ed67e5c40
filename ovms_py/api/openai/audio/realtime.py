"""OpenAI's Realtime API is not served, but the Agents SDK's voice pipeline speaks through it by default."""

from fastapi import APIRouter, WebSocket, status

router = APIRouter()

# A reason may have 123 bytes.
_REASON = 'The Realtime API is not served. In the Agents SDK, use VoicePipeline(tts_model="tts-1") with an AudioInput.'


@router.websocket("/realtime")
async def realtime(socket: WebSocket) -> None:
    """Of a refused handshake, clients show only the status. They do show why a connection was closed."""
    if "origin" not in socket.headers:  # the guards see no WebSocket, and a web page is to learn nothing
        await socket.accept()
    await socket.close(status.WS_1008_POLICY_VIOLATION, _REASON)
