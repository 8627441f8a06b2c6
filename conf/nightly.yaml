# A template for your own logs. docs/config.md and docs/operations.md list every setting.
name: notifications
output: ../runs/notifications
gamma: 0.99
logs:
  path: logs/
  episode: mdp_id
  order: sequence_number
  time: logged_at
  window: 30d
  policy: model_version
  state: [state_features]
  action: action
  allowed: possible_actions
  reward: reward
  metrics: [unsubscribed]
  propensity: action_probability
  terminal: terminal
evaluate:
  policies:
    - {name: uniform, uniform: true}
promote:
  approval: manual
  guardrails: {unsubscribed: {max_increase: 0.001}}
nightly:
  keep: 7
