# Overlay: trains the policy in bfloat16. The encoder has its own `dtype` setting.
trainer:
  precision: bf16-mixed
