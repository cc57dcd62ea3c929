# The Jobs call no API. An account of their own is for a cloud identity or an admission policy.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: strop
