# ReAgent's CartPole sample (github.com/facebookresearch/ReAgent): episodes that end in a marker row.
name: cartpole
output: ../runs/cartpole
logs:
  path: cartpole_pre_timeline.json.gz
  episode: mdp_id
  order: sequence_number
  state: [state_features]
  action: action
  allowed: possible_actions
  reward: reward
  propensity: action_probability   # Always null here, so the logging policy is fitted.
  # The logs have no flags. This takes every marker row as terminal, as ReAgent does, though some are
  # only the time limit. Episodes with no marker are truncated.
  derive: {done: action IS NULL}
  terminal: done
