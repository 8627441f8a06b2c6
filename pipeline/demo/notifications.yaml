# The demo: which message, if any, to send each user each day.
name: notifications
output: .
gamma: 0.99
logs:
  path: logs.parquet
  episode: user
  order: day
  state: [segment, fatigue, night]
  action: message
  allowed: allowed
  reward: clicked
  metrics: [unsubscribed]
  propensity: probability
  terminal: done
evaluate:
  segment: segment
  policies:
    - {name: uniform, uniform: true}
promote:
  guardrails: {unsubscribed: {max_increase: 0.01}}
