"""The model repository: `config` reads what to serve, `pull` fetches models, and `export` converts them."""
