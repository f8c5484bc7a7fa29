# Four workers as an indexed Job. Name an image that holds rpcfast and roll_call.py, then:
#   kubectl create secret generic rpcfast --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f job.yaml
apiVersion: v1
kind: Service
metadata:
  name: roll-call
spec:
  clusterIP: None  # gives each pod a name, such as roll-call-0.roll-call
  publishNotReadyAddresses: true
  selector:
    job-name: roll-call
---
apiVersion: batch/v1
kind: Job
metadata:
  name: roll-call
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      subdomain: roll-call
      restartPolicy: Never
      containers:
        - name: worker
          image: your-image
          command: [python, roll_call.py]
          env:
            - name: WORLD_SIZE  # the same as completions
              value: "4"
            - name: MASTER_ADDR
              value: roll-call-0.roll-call
            - name: RPCFAST_INIT_TIMEOUT  # leaves time to schedule pods and pull the image
              value: "600"
            - name: RPCFAST_SECRET
              valueFrom:
                secretKeyRef:
                  name: rpcfast
                  key: secret
