"""An office assistant's tools, three conversations with it, and requests that each need one call."""

from typing import Any


def _tool(name: str, description: str, **parameters: tuple[str, str]) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": meaning} for key, (kind, meaning) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_DATE = ("string", "The date, as YYYY-MM-DD.")
_PATH = ("string", "The file's path.")
_ORDER = ("integer", "The order's number.")

TOOLS = [
    _tool("get_weather", "Get the forecast for a city.", city=("string", "The city's name."), date=_DATE),
    _tool("find_trains", "List trains.", origin=("string", "From where."), to=("string", "To where."), date=_DATE),
    _tool("book_train", "Book seats on a train.", train=("string", "Its code."), seats=("integer", "How many.")),
    _tool("find_hotels", "List hotels with a free room.", city=("string", "The city's name."), date=_DATE),
    _tool("list_files", "List the files in a folder.", folder=("string", "The folder's path.")),
    _tool("read_file", "Read a text file.", path=_PATH),
    _tool("move_file", "Move or rename a file.", path=_PATH, target=("string", "Its new path.")),
    _tool("delete_file", "Delete a file for good.", path=_PATH),
    _tool("get_order", "Look up an order.", order=_ORDER),
    _tool("track_parcel", "Find where a parcel is.", code=("string", "Its tracking code.")),
    _tool("refund_order", "Refund part of an order.", order=_ORDER, amount=("number", "The sum, in euros.")),
    _tool("send_email", "Send an email.", to=("string", "The address."), text=("string", "The message.")),
]

# Each gives every value that its tool needs.
REQUESTS = [
    ("find_trains", "Which trains go from Hamburg to Copenhagen on 2031-09-17?"),
    ("send_email", "Email ana@example.com and say that the meeting has moved to Thursday."),
    ("get_weather", "What will the weather be in Porto on 2031-03-22?"),
    ("move_file", "Move the file notes/june.txt to archive/2030/june.txt."),
    ("refund_order", "Refund 24.5 euros of order 80417."),
    ("find_hotels", "Find a hotel in Ljubljana for 2031-11-08."),
    ("find_trains", "I need a train from Vienna to Trieste. The date is 2032-01-30."),
    ("send_email", "Tell sam@example.org by email that the invoice is paid."),
    ("get_weather", "Will it rain in Tallinn on 2031-07-12?"),
    ("move_file", "Rename photos/img_0042.png to photos/harbour.png."),
    ("refund_order", "Order 1963 arrived broken, so give back 112 euros."),
    ("find_hotels", "Where can I stay in Ghent on 2032-02-14?"),
]

# Each step: what the user asks, the call that answers it, and that call's result.
CONVERSATIONS: list[list[tuple[str, str, dict[str, Any], object]]] = [
    [
        ("What is the weather in Lyon on 2031-05-04?", "get_weather", {"city": "Lyon", "date": "2031-05-04"},
         {"sky": "clear", "high": 21, "low": 9, "rain_chance": 0.1}),
        ("Find me trains from Paris to Lyon that day.", "find_trains",
         {"origin": "Paris", "to": "Lyon", "date": "2031-05-04"},
         [{"train": "T6601", "leaves": "07:00", "euros": 54}, {"train": "T6609", "leaves": "09:00", "euros": 71}]),
        ("Book two seats on the earlier one.", "book_train", {"train": "T6601", "seats": 2},
         {"booking": "QX41", "coach": 5, "seats": [31, 32]}),
        ("Now find a hotel there for that night.", "find_hotels", {"city": "Lyon", "date": "2031-05-04"}, []),
    ],
    [
        ("List the files in reports.", "list_files", {"folder": "reports"},
         ["reports/draft.txt", "reports/budget.txt", "reports/old-notes.txt"]),
        ("Read the draft.", "read_file", {"path": "reports/draft.txt"},
         {"text": "Sales rose in spring and fell in summer. The new warehouse opens in October, a month late."}),
        ("Rename it to reports/final.txt.", "move_file", {"path": "reports/draft.txt", "target": "reports/final.txt"},
         {"moved": True}),
        ("Delete the old notes.", "delete_file", {"path": "reports/old-notes.txt"}, {"deleted": True}),
    ],
    [
        ("Look up order 5521.", "get_order", {"order": 5521},
         {"items": ["desk lamp", "cable"], "euros": 48.5, "parcel": "PK-20931", "email": "buyer@example.com"}),
        ("Where is its parcel?", "track_parcel", {"code": "PK-20931"},
         {"status": "delayed", "last_seen": "sorting centre", "days_late": 4}),
        ("Refund 10 euros of that order.", "refund_order", {"order": 5521, "amount": 10}, {"refunded": 10}),
        ("Email the buyer to say sorry for the delay.", "send_email",
         {"to": "buyer@example.com", "text": "Sorry for the delay."}, {"sent": True}),
    ],
]  # fmt: skip
