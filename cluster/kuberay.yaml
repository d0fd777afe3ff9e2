# A KubeRay job: a CPU head, and up to 8 GPU workers that start when the run needs them.
# Build the image from cluster/Dockerfile. Its nodes need NVIDIA's driver 580 or later. Give it the bucket's keys with
#   kubectl create secret generic distcl-bucket --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
# Its pods are tested against Kubernetes' schema, but it has not been run on Kubernetes.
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
    authOptions: {mode: token}  # without a token, Ray's head does not start
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: your-registry/distcl
              envFrom: [{secretRef: {name: distcl-bucket}}]  # only the driver reads and writes the bucket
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
                env: [{name: RAY_worker_niceness, value: "0"}]
                resources: {limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}}
