# Overlay: trains DreamerV3 on the VLM's last few hidden states of the prompt and the answer.
extends: base.yaml
model:
  init_args:
    readout: {last_text_tokens: 6, join_layers: width, keep: [prompt, generated]}
    replay_steps: 50000
