from typing import Any


def layer_forward(layer: Any, stock: Any, named: dict[str, Any]) -> Any:
    return stock(**named)
