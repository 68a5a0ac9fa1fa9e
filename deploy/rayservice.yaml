# backchat on KubeRay, a replica to each GPU. docs/deploy.md says how to fill it in.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: backchat
spec:
  # This part is an ordinary Ray Serve config file, which `serve deploy` takes as well.
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: backchat
        import_path: backchat.server.replica:build
        route_prefix: /
        args:
          preset: gpu
          settings:
            ray.min_replicas: 2
            ray.max_replicas: 8
            runtime.threads: 4
            server.max_connections: 16
            server.drain: 120
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image backchat:cuda
              envFrom: &secrets
                - secretRef:
                    name: backchat
              resources:
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 150
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: "1" }
