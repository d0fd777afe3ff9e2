# A KubeRay job: a CPU head, and up to 8 GPU workers that start when the run needs them.
# Build the image from cluster/Dockerfile. Only this file's shape has been checked; it has not been run on Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distcl
spec:
  # The head cannot see how far the cluster may grow, so the job says what it wants.
  entrypoint: >-
    distcl run evocl-fashion method.offspring=4096 cluster.workers=8 cluster.gpus_per_worker=1
    --address auto --out s3://your-bucket/runs/evocl-fashion
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: your-registry/distcl
              resources: {limits: {cpu: "4", memory: 16Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: your-registry/distcl
                resources: {limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}}
