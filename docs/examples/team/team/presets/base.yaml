required_plugins: ["team>=1.0"]
strategy: top_k
sampler: hard_examples
schedulers: [trapezoid]
loggers: [sqlite]
callbacks: [retrieval]
checkpoint: {monitor: val/recall, mode: max}
