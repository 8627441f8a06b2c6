# Evaluation alone, on the Open Bandit Dataset (github.com/st-tech/zr-obp): each row is one decision.
name: open_bandit
output: ../runs/open_bandit
logs:
  path: men.csv.gz
  state: [position, "user_feature_*", "user-item_affinity_*"]
  action: item_id
  reward: click
  propensity: propensity_score
train:
  candidates: []                   # Train nothing, and score the policies below on every row.
evaluate:
  segment: position
  policies:
    - {name: uniform, uniform: true}
    - {name: item 0, constant: 0}
