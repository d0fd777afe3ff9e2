# Your own machines, over ssh. Each needs rsync, and the same Python (3.11 or later) as `python`.
cluster_name: distcl

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
min_workers: 2  # both: the number of worker_ips
max_workers: 2

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

# Run `ray up` from the top of the checkout. It copies these again each time, your own configs/*.yaml included.
file_mounts:
  ~/distcl-checkout/distcl: ./distcl
  ~/distcl-checkout/configs: ./configs
  ~/distcl-checkout/pyproject.toml: ./pyproject.toml
  ~/distcl-checkout/setup.py: ./setup.py
  ~/distcl-checkout/README.md: ./README.md
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - cd ~/distcl-checkout && { python -c "import ray, distcl.cli, distcl.engine.launch" 2>/dev/null || pip install -e .; }

# Under Ray's second autoscaler, on-premises workers never join.
# Drop --num-cpus=0 if the head should host workers too.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0 RAY_worker_niceness=0 ray start --head --port=6379 --num-cpus=0
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
