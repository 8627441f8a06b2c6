# ReAgent's Pendulum sample (github.com/facebookresearch/ReAgent): one continuous action.
name: pendulum
output: ../runs/pendulum
logs:
  path: pendulum_pre_timeline.json.gz
  episode: mdp_id
  order: sequence_number
  state: [state_features]
  action: action
  action_bounds: {"3": [-2, 2]}
  out_of_bounds: clip              # The logs hold the torque from before the simulator clipped it.
  reward: reward
  propensity: action_probability   # Always 1: found to be a placeholder, and not used.
  last_row: truncated
