# Needs your own image and a Secret named demur-keys: see docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: demur
spec:
  # Stop a pod before starting its replacement: a surge pod would stay pending where no GPU is spare.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app: demur }
  template:
    metadata:
      labels: { app: demur }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      # The Service's links would set DEMUR_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: demur
          image: registry.example/demur-gpu:0.3.0
          env:
            - { name: DEMUR_DEVICE, value: cuda }
            - { name: DEMUR_API_KEYS_FILE, value: /keys/keys }
            - { name: DEMUR_METRICS_PORT, value: "9464" }
            - { name: DEMUR_DECODERS, value: "4" }
          # DEMUR_RECORDS and DEMUR_RECORDS_KEY. Without this Secret, nothing is stored.
          envFrom:
            - secretRef: { name: demur-records, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: metrics, containerPort: 9464 }
          resources:
            # From the formula in docs/deployment.md, and 2 GiB for CUDA's libraries.
            requests: { cpu: "4", memory: 16Gi }
            limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: 1 }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          lifecycle:
            # Traffic goes on arriving for a moment after a pod is told to stop.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: keys, mountPath: /keys, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: keys, secret: { secretName: demur-keys } }
        - { name: tmp, emptyDir: { medium: Memory } }
---
apiVersion: v1
kind: Service
metadata:
  name: demur
spec:
  selector: { app: demur }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
# The metrics count verdicts, and their port needs no key.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: demur
spec:
  podSelector:
    matchLabels: { app: demur }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8000 }]
    - ports: [{ port: 9464 }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: demur
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: demur }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # Files are decoded on the CPU, so its use follows the load on a GPU node too.
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
