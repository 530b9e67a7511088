# A grid for `pr2l grid`: compares PPO on the VLM's reward alone with PPO on the environment's reward.
config: [configs/house/vlm_reward.yaml]
arms:
  vlm_reward: []
  true_reward: [{model.reward: null}]
  # A control: the question names a random one of the four objects, while the policy's prompt names the goal.
  wrong_question: [{model.reward.question: "Is there a {random_kind} in this image?"}]
seeds: [5, 6, 7, 8, 9]  # Seeds 0 to 4 were used to choose the learning rate.
