# A farm of NVIDIA and AMD nodes under KubeRay. Not tried on Kubernetes.
#
#   kubectl create secret generic tilefarm --from-literal=token=$(openssl rand -hex 32)
#   kubectl apply -f kuberay.yaml
#   in the head's pod:  tilefarm run sweep.yaml --address auto --out /runs/sweep
#
# Replace the images by your own, each with the same tilefarm installed.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tilefarm
spec:
  headGroupSpec:
    rayStartParams: {disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - name: head
            image: tilefarm
            env: &env
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: tilefarm, key: token}}}
              - {name: RAY_worker_niceness, value: "0"}
            resources: {limits: {cpu: "8", memory: 16Gi}}
            volumeMounts: [{name: runs, mountPath: /runs}]
        # A block volume: SQLite's log does not work over a network file system.
        volumes: [{name: runs, persistentVolumeClaim: {claimName: tilefarm-runs}}]
  workerGroupSpecs:
    - groupName: nvidia
      replicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: tilefarm
              env: *env
              resources: {limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}}
    - groupName: amd
      replicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: tilefarm-rocm
              env: *env
              resources: {limits: {cpu: "16", memory: 64Gi, amd.com/gpu: "1"}}
