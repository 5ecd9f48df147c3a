"""From config.json to a model's spec and its sharding. No torch, so the API server can use it."""
