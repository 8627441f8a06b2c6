# REINFORCE as it was designed to run: collect, train, and again. First make a start with
#   policyloop collect CartPole-v1 runs/cartpole_logs --episodes 50
name: cartpole_online
output: ../runs/cartpole_online
logs:
  path: ../runs/cartpole_logs
  episode: episode
  order: step
  state: [observation]
  action: action
  actions: [0, 1]
  reward: reward
  propensity: propensity
  terminal: terminal
  truncated: truncated
train:
  workers: 0                       # A Ray Train group takes seconds to start, and would do so each round.
  steps: 250
  online: {simulator: CartPole-v1, rounds: 25, episodes: 24}
  candidates:
    - name: reinforce
      algorithm: reinforce
      hidden: [16]
      learning_rate: 0.01
      batch_size: 12
      bootstrap: true              # Reaching the time limit is not a failure.
      correction: step             # A round takes ten steps on the same episodes.
      max_ratio: 2
evaluate:
  simulator: CartPole-v1
