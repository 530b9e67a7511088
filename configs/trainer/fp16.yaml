# Overlay: trains the policy in float16 with loss scaling, for GPUs without bfloat16. The encoder has its own
# `dtype` setting.
trainer:
  precision: 16-mixed
