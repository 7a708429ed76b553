# Generated from geometries/ by `make generate`.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
  extendedResourceName: nvidia.com/gpu
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.nvidia.com
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.10gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
  extendedResourceName: nvidia.com/mig-1g.10gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.10gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.10gb+me'
  extendedResourceName: nvidia.com/mig-1g.10gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.12gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.12gb'
  extendedResourceName: nvidia.com/mig-1g.12gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.12gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.12gb+me'
  extendedResourceName: nvidia.com/mig-1g.12gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.18gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.18gb'
  extendedResourceName: nvidia.com/mig-1g.18gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.18gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.18gb+me'
  extendedResourceName: nvidia.com/mig-1g.18gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.20gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.20gb'
  extendedResourceName: nvidia.com/mig-1g.20gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.23gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.23gb'
  extendedResourceName: nvidia.com/mig-1g.23gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.23gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.23gb+me'
  extendedResourceName: nvidia.com/mig-1g.23gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.24gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.24gb'
  extendedResourceName: nvidia.com/mig-1g.24gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.24gb.gfx.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.24gb+gfx'
  extendedResourceName: nvidia.com/mig-1g.24gb.gfx
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.24gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.24gb+me'
  extendedResourceName: nvidia.com/mig-1g.24gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.24gb.me.all.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.24gb+me.all'
  extendedResourceName: nvidia.com/mig-1g.24gb.me.all
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.24gb-me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.24gb-me'
  extendedResourceName: nvidia.com/mig-1g.24gb-me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.34gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.34gb'
  extendedResourceName: nvidia.com/mig-1g.34gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.34gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.34gb+me'
  extendedResourceName: nvidia.com/mig-1g.34gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.35gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.35gb'
  extendedResourceName: nvidia.com/mig-1g.35gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.35gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.35gb+me'
  extendedResourceName: nvidia.com/mig-1g.35gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.36gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.36gb'
  extendedResourceName: nvidia.com/mig-1g.36gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.45gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.45gb'
  extendedResourceName: nvidia.com/mig-1g.45gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.47gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.47gb'
  extendedResourceName: nvidia.com/mig-1g.47gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.5gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.5gb'
  extendedResourceName: nvidia.com/mig-1g.5gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.5gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.5gb+me'
  extendedResourceName: nvidia.com/mig-1g.5gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.67gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.67gb'
  extendedResourceName: nvidia.com/mig-1g.67gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.6gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.6gb'
  extendedResourceName: nvidia.com/mig-1g.6gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.6gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.6gb+me'
  extendedResourceName: nvidia.com/mig-1g.6gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-1g.70gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.70gb'
  extendedResourceName: nvidia.com/mig-1g.70gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.10gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.10gb'
  extendedResourceName: nvidia.com/mig-2g.10gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.12gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.12gb'
  extendedResourceName: nvidia.com/mig-2g.12gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.12gb.me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.12gb+me'
  extendedResourceName: nvidia.com/mig-2g.12gb.me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.20gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.20gb'
  extendedResourceName: nvidia.com/mig-2g.20gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.24gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.24gb'
  extendedResourceName: nvidia.com/mig-2g.24gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.35gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.35gb'
  extendedResourceName: nvidia.com/mig-2g.35gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.36gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.36gb'
  extendedResourceName: nvidia.com/mig-2g.36gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.45gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.45gb'
  extendedResourceName: nvidia.com/mig-2g.45gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.47gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.47gb'
  extendedResourceName: nvidia.com/mig-2g.47gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.48gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.48gb'
  extendedResourceName: nvidia.com/mig-2g.48gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.48gb.gfx.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.48gb+gfx'
  extendedResourceName: nvidia.com/mig-2g.48gb.gfx
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.48gb.me.all.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.48gb+me.all'
  extendedResourceName: nvidia.com/mig-2g.48gb.me.all
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.48gb-me.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.48gb-me'
  extendedResourceName: nvidia.com/mig-2g.48gb-me
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.67gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.67gb'
  extendedResourceName: nvidia.com/mig-2g.67gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-2g.70gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.70gb'
  extendedResourceName: nvidia.com/mig-2g.70gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.135gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.135gb'
  extendedResourceName: nvidia.com/mig-3g.135gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.139gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.139gb'
  extendedResourceName: nvidia.com/mig-3g.139gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.20gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.20gb'
  extendedResourceName: nvidia.com/mig-3g.20gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.40gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
  extendedResourceName: nvidia.com/mig-3g.40gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.47gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.47gb'
  extendedResourceName: nvidia.com/mig-3g.47gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.48gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.48gb'
  extendedResourceName: nvidia.com/mig-3g.48gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.71gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.71gb'
  extendedResourceName: nvidia.com/mig-3g.71gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.72gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.72gb'
  extendedResourceName: nvidia.com/mig-3g.72gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.90gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.90gb'
  extendedResourceName: nvidia.com/mig-3g.90gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-3g.93gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.93gb'
  extendedResourceName: nvidia.com/mig-3g.93gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.135gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.135gb'
  extendedResourceName: nvidia.com/mig-4g.135gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.139gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.139gb'
  extendedResourceName: nvidia.com/mig-4g.139gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.20gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.20gb'
  extendedResourceName: nvidia.com/mig-4g.20gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.24gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.24gb'
  extendedResourceName: nvidia.com/mig-4g.24gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.40gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.40gb'
  extendedResourceName: nvidia.com/mig-4g.40gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.47gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.47gb'
  extendedResourceName: nvidia.com/mig-4g.47gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.48gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.48gb'
  extendedResourceName: nvidia.com/mig-4g.48gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.71gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.71gb'
  extendedResourceName: nvidia.com/mig-4g.71gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.72gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.72gb'
  extendedResourceName: nvidia.com/mig-4g.72gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.90gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.90gb'
  extendedResourceName: nvidia.com/mig-4g.90gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.93gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.93gb'
  extendedResourceName: nvidia.com/mig-4g.93gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.96gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.96gb'
  extendedResourceName: nvidia.com/mig-4g.96gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-4g.96gb.gfx.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.96gb+gfx'
  extendedResourceName: nvidia.com/mig-4g.96gb.gfx
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.141gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.141gb'
  extendedResourceName: nvidia.com/mig-7g.141gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.144gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.144gb'
  extendedResourceName: nvidia.com/mig-7g.144gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.180gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.180gb'
  extendedResourceName: nvidia.com/mig-7g.180gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.186gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.186gb'
  extendedResourceName: nvidia.com/mig-7g.186gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.269gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.269gb'
  extendedResourceName: nvidia.com/mig-7g.269gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.278gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.278gb'
  extendedResourceName: nvidia.com/mig-7g.278gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.40gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.40gb'
  extendedResourceName: nvidia.com/mig-7g.40gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.80gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.80gb'
  extendedResourceName: nvidia.com/mig-7g.80gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.94gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.94gb'
  extendedResourceName: nvidia.com/mig-7g.94gb
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-7g.96gb.reslice.dev
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.96gb'
  extendedResourceName: nvidia.com/mig-7g.96gb
