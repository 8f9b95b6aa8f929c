"""The formats that hold optimizer state in fewer bits than float32."""
