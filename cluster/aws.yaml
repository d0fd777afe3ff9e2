# AWS: a CPU head, and up to 8 spot GPU workers that start when a run needs them.
# Checked against Ray's schema only; it has not been run on AWS.
cluster_name: distcl
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  head_image: rayproject/ray:2.61.0-py311
  container_name: distcl

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it hosts the drivers alone
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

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

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
