# AWS: a CPU head, and up to 8 spot GPU workers that start when a run needs them.
# Its schema and its set-up command are tested, but it has not been run on AWS.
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
      # An image with Docker and NVIDIA's driver 580 or later, which torch's CUDA 13 needs. This gives your region's:
      # aws ssm get-parameter --query Parameter.Value --name \
      #   /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      ImageId: &image ami-your-image
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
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

# Docker makes the checkout's own folder as root, so the image's user builds from a copy.
setup_commands:
  - copy=$(mktemp -d) && cp -r ~/distcl-checkout/. "$copy" && pip install --no-cache-dir "$copy"

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
