"""Makes an embedder or a reranker of a model: `pipeline` reads what follows the model, and `mapping` declares it."""
