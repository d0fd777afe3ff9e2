# Google Cloud: a CPU head, and up to 8 spot GPU workers that start when a run needs them.
# Checked against Ray's schema only; it has not been run on Google Cloud.
cluster_name: distcl
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: your-project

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
      machineType: n2-standard-8
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            # Any image with Docker and NVIDIA's driver.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu128-ubuntu-2204-nvidia-570
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      machineType: n1-standard-4
      guestAccelerators: [{acceleratorType: nvidia-tesla-t4, acceleratorCount: 1}]
      scheduling: [{preemptible: true}, {onHostMaintenance: TERMINATE}]
      disks: *disk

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
