# kubectl apply -f launch/rayjob.yaml
# Needs KubeRay 1.6 or newer, an image built from launch/Dockerfile, and a ReadWriteMany claim named rayrl-runs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayrl
spec:
  entrypoint: python3 -m rayrl train --config gsm8k --output_dir /runs/gsm8k
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "900"
      PYTHONUNBUFFERED: "1"
  backoffLimit: 2  # each retry gets a new cluster and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes a Secret with a random token and gives it to the pods
    headGroupSpec:
      rayStartParams:
        num-gpus: "0"
      template:
        spec:
          terminationGracePeriodSeconds: 900
          containers:
            - name: head
              image: &image registry.example.com/rayrl:0.1.0
              env: &env
                - name: HF_HOME
                  value: /runs/huggingface
                - name: HF_TOKEN  # for gated models
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
                - name: WANDB_API_KEY  # for log.wandb_project
                  valueFrom:
                    secretKeyRef: {name: wandb, key: token, optional: true}
              # Kubernetes signals only Ray, which would end the run unsaved. The pattern matches the entrypoint.
              # Unlike a second SIGTERM, SIGHUP does not cut short a save that KubeRay has already asked for.
              lifecycle:
                preStop:
                  exec:
                    command:
                      - bash
                      - -c
                      - |
                        run=$(pgrep --oldest --full '^python3 -m rayrl ') || exit 0
                        kill -HUP "$run"
                        while kill -0 "$run" 2>/dev/null; do sleep 1; done
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: &mounts
                - {name: runs, mountPath: /runs}
          volumes: &volumes
            - name: runs
              persistentVolumeClaim: {claimName: rayrl-runs}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 900
            containers:
              - name: worker
                image: *image
                env: *env
                lifecycle:
                  preStop:  # the actors stay until the run has saved and ended them
                    exec:
                      command: [bash, -c, "while pgrep --full '^ray::[A-Za-z]+Actor' >/dev/null; do sleep 1; done"]
                resources:
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
                volumeMounts: *mounts
            volumes: *volumes
