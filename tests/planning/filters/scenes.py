"""Seeded random clusters that an API server accepts and that exercise every filter."""

import random

from reslice.model.pods import parse_pod

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
SLICE = "nvidia.com/mig-1g.10gb"
WIDGET = "example.com/widget"
HOST = "example.com/host"
RACK = "example.com/rack"
GENERATION = "example.com/generation"
ZONE = "topology.kubernetes.io/zone"
OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
NAMESPACES = {"filters-a": {"team": "red"}, "filters-b": {"team": "blue"}, "filters-c": {}}
NODE_LABELS = {ZONE: ["z1", "z2", "z3"], RACK: ["r1", "r2", ""], GENERATION: ["3", "10", "new"]}
POD_LABELS = {"app": ["web", "db", "job"], "track": ["old", "new"]}
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]


class Scene:
    """Raw objects. `fates` names the bound pods that are to be terminating or finished."""

    def __init__(self, seed, nodes=12, bound=24, waiting=32):
        self.random = random.Random(seed)
        self.seed = seed
        self.names = [f"filters-{seed}-{number}" for number in range(nodes)]
        self.nodes = [self._node(name) for name in self.names]
        self.volumes, self.claims = [], []
        self.bound = [self._bound_pod(f"bound-{number}") for number in range(bound)]
        self.waiting = []
        for number in range(waiting):
            make = self._pick([self._waiting_pod] * 5 + [self._spreader] * 2 + [self._grouped])
            pod = make(f"waiting-{number}")
            if self.waiting and self._chance(0.25):  # A replica: groups need more than one member.
                twin = self._pick(self.waiting)
                pod = {**twin, "metadata": {**twin["metadata"], "name": f"waiting-{number}"}}
            self.waiting.append(pod)
        self.fates = {
            pod["metadata"]["name"]: self._pick(["terminating", "terminating", "finished"])
            for pod in self.bound
            if self._chance(0.3)
        }
        # The scheduler keeps a node's ports as a set: when one of two pods that were forced onto
        # the same port finishes, it frees the port. A kubelet would never have admitted both.
        taken = set()
        for pod in self.bound:
            ports = {(pod["spec"]["nodeName"], port) for port in parse_pod(pod).constraints.ports}
            if ports & taken:
                for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
                    container.pop("ports", None)
            taken |= ports

    def _chance(self, probability):
        return self.random.random() < probability

    def _pick(self, options):
        return self.random.choice(list(options))

    def _some(self, options, most=2):
        return self.random.sample(list(options), self.random.randint(1, most))

    def _several(self, make, most=2):
        return [make() for _ in range(self._pick([1, 1, most]))]

    def _maybe(self, probability, **options):
        """Each field, independently, with one of its options."""
        return {key: self._pick(of) for key, of in options.items() if self._chance(probability)}

    def _node(self, name):
        labels = {HOST: name, **self._maybe(0.85, **NODE_LABELS)}
        labels |= self._maybe(0.15, **{OLD_ZONE: NODE_LABELS[ZONE]})
        taints = [
            {"key": key, "value": self._pick("xy"), "effect": self._pick(EFFECTS)}
            for key in ("gpu", "spot")
            if self._chance(0.12)
        ]
        ready = not self._chance(0.05)
        if not ready:  # As the node controller would.
            taints.append({"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"})
        allocatable = {
            "cpu": self._pick(["2", "3500m", "8"]),
            "memory": self._pick(["2Gi", "3G", "8Gi"]),
            "pods": self._pick(["2", "4", "110", "110", "110"]),
            SLICE: "100",
            **self._maybe(0.7, **{WIDGET: ["1", "3"], "ephemeral-storage": ["1Gi", "4Gi"]}),
        }
        return {
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": taints, "unschedulable": self._chance(0.07)},
            "status": {
                "allocatable": allocatable,
                "conditions": [{"type": "Ready", "status": str(ready)}],
            },
        }

    def _pod(self, name):
        labels = self._maybe(0.85, **POD_LABELS)
        namespace = self.random.choices(list(NAMESPACES), (6, 2, 1))[0]
        spec = {"containers": [self._container("main")], "affinity": {}}
        if self._chance(0.3):
            spec["containers"].append(self._container("second"))
        if self._chance(0.35):
            spec["initContainers"] = [
                self._container(f"init-{number}") | self._maybe(0.5, restartPolicy=["Always"])
                for number in range(self._pick([1, 2, 3]))
            ]
        if self._chance(0.35):
            self._add_port(spec)
        if self._chance(0.15):
            spec["runtimeClassName"] = "filters"
        if self._chance(0.1):
            cpu = sum(
                int(container["resources"]["requests"].get("cpu", "0m")[:-1])
                for container in spec["containers"] + spec.get("initContainers", [])
            )
            spec["resources"] = {"requests": {"cpu": f"{cpu + 1000}m"}}
        return {"metadata": {"namespace": namespace, "name": name, "labels": labels}, "spec": spec}

    def _container(self, name):
        requests = self._maybe(0.4, cpu=["0m", "250m", "500m", "1000m"], memory=["512Mi", "1G"])
        if name.startswith("init"):
            requests["cpu"] = self._pick(["500m", "1250m"])
        limits = self._maybe(0.06, **{WIDGET: ["1", "2"], "ephemeral-storage": ["1Gi", "2Gi"]})
        return {
            "name": name,
            "image": "none",
            "resources": {"requests": requests, "limits": limits},
        }

    def _add_port(self, spec):
        number = self._pick([80, 80, 80, 443])
        port = {"containerPort": number, **self._maybe(0.3, protocol=["TCP", "UDP"])}
        port |= self._maybe(0.5, hostIP=["0.0.0.0", "127.0.0.1", "127.0.0.2"])
        if self._chance(0.3):
            spec["hostNetwork"] = True
        elif self._chance(0.85):
            port |= {"containerPort": 8000, "hostPort": number}
        self._pick(spec["containers"] + spec.get("initContainers", []))["ports"] = [port]

    def _bound_pod(self, name):
        pod = self._pod(name)
        pod["spec"]["nodeName"] = self._pick(self.names)
        if self._chance(0.15):
            pod["spec"]["affinity"]["podAntiAffinity"] = {REQUIRED: self._several(self._pod_term)}
        return pod

    def _waiting_pod(self, name):
        pod = self._pod(name)
        spec, affinity = pod["spec"], pod["spec"]["affinity"]
        spec["containers"][0]["resources"]["limits"][SLICE] = "1"
        spec["nodeSelector"] = self._maybe(0.06, **NODE_LABELS)
        if self._chance(0.6):
            spec["tolerations"] = self._several(self._toleration, 4)
        if self._chance(0.25):
            affinity["nodeAffinity"] = {REQUIRED: self._node_terms()}
        for kind in ("podAffinity", "podAntiAffinity"):
            if self._chance(0.22):
                affinity[kind] = {REQUIRED: self._several(self._pod_term)}
        if self._chance(0.4):
            keys = self._some([HOST, ZONE, RACK], self._pick([1, 2]))
            spec["topologySpreadConstraints"] = [self._spread(key) for key in keys]
        if self._chance(0.25):
            claims = self._several(lambda: self._claim(pod["metadata"]["namespace"]))
            spec["volumes"] = [
                {"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims
            ]
        return pod

    def _light_pod(self, name, labels, **spec):
        """The fine points of the last filters show only in pods that pass the earlier ones."""
        container = {"name": "main", "image": "none", "resources": {"limits": {SLICE: "1"}}}
        metadata = {"namespace": "filters-a", "name": name, "labels": labels}
        return {"metadata": metadata, "spec": {"containers": [container], **spec}}

    def _spreader(self, name):
        everyone = {"labelSelector": {"matchExpressions": [{"key": "app", "operator": "Exists"}]}}
        return self._light_pod(
            name,
            {key: self._pick(values) for key, values in POD_LABELS.items()},
            nodeSelector=self._maybe(0.25, **NODE_LABELS),
            topologySpreadConstraints=[
                self._spread(key) | everyone | {"matchLabelKeys": self._pick([[], ["track"]])}
                for key in self._some([HOST, ZONE, RACK])
            ],
        )

    def _grouped(self, name):
        labels = {"group": self._pick("ab")}
        terms = [
            {"topologyKey": key, "labelSelector": {"matchLabels": labels}}
            for key in self._some([HOST, ZONE, RACK])
        ]
        kind = self._pick(["podAffinity", "podAffinity", "podAntiAffinity"])
        return self._light_pod(name, labels, affinity={kind: {REQUIRED: terms}})

    def _toleration(self):
        # None covers the not-ready taint, where reslice is stricter on purpose.
        key, effect = self._pick(["gpu", "spot"]), self._maybe(0.4, effect=EFFECTS)
        return self._pick(
            [
                {"key": key, "operator": "Exists", **effect},
                {"key": key, "value": self._pick("xy"), **effect},
                {"key": "node.kubernetes.io/unschedulable", "operator": "Exists", **effect},
                {"operator": "Exists", "effect": "NoExecute"},
            ]
        )

    def _requirement(self, labels):
        key = self._pick(labels)
        operator = self._pick(["In", "In", "NotIn", "Exists", "DoesNotExist"])
        if key == GENERATION and self._chance(0.6):
            operator, number = self._pick(["Gt", "Lt"]), self._pick(["3", "5", "10"])
            return {"key": key, "operator": operator, "values": [number]}
        values = self._some(labels[key]) if operator.endswith("In") else []
        return {"key": key, "operator": operator, "values": values}

    def _node_terms(self):
        def term():
            found = {}
            if self._chance(0.85):
                found["matchExpressions"] = self._several(lambda: self._requirement(NODE_LABELS))
            if self._chance(0.25):
                operator, names = self._pick(["In", "NotIn"]), [self._pick(self.names)]
                found["matchFields"] = [
                    {"key": "metadata.name", "operator": operator, "values": names}
                ]
            return found

        return {"nodeSelectorTerms": self._several(term, 3)}

    def _peers(self, *own_label_fields):
        if self._chance(0.05):
            return {}
        if self._chance(0.1):
            return {"labelSelector": {}}
        if self._chance(0.3):
            return {"labelSelector": {"matchExpressions": [self._requirement(POD_LABELS)]}}
        own = {self._pick(own_label_fields): ["track"]} if self._chance(0.4) else {}
        return {"labelSelector": {"matchLabels": {"app": self._pick(POD_LABELS["app"])}}, **own}

    def _pod_term(self):
        # No NotIn or DoesNotExist: Kubernetes 1.34 lets those match every namespace, by a bug
        # (https://github.com/kubernetes/kubernetes/issues/141526).
        has_team = {"matchExpressions": [{"key": "team", "operator": "Exists"}]}
        selectors = [{}, has_team, {"matchLabels": {"team": self._pick(["red", "blue"])}}]
        return {
            "topologyKey": self._pick([HOST, HOST, ZONE, RACK]),
            **self._peers("matchLabelKeys", "mismatchLabelKeys"),
            **self._maybe(0.25, namespaces=[self._some(NAMESPACES)], namespaceSelector=selectors),
        }

    def _spread(self, key):
        policies = ["Honor", "Ignore"]
        spread = {
            "topologyKey": key,
            "maxSkew": self._pick([1, 1, 1, 2]),
            **self._peers("matchLabelKeys"),
            **self._maybe(0.6, nodeAffinityPolicy=policies, nodeTaintsPolicy=policies),
        }
        if self._chance(0.1):
            return spread | {"whenUnsatisfiable": "ScheduleAnyway"}
        return spread | {"whenUnsatisfiable": "DoNotSchedule"} | self._maybe(0.3, minDomains=[3, 4])

    def _claim(self, namespace):
        """Its name ends in the state that it is to be put in."""
        state = self._pick(["bound"] * 16 + ["unbound", "promised", "terminating", "lost"])
        name = f"filters-{self.seed}-{len(self.claims)}-{state}"
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
        volume = {"capacity": size, "hostPath": {"path": "/unused"}, **modes}
        if self._chance(0.5):
            volume["nodeAffinity"] = {"required": self._node_terms()}
        zones = ["z1", "z2__z3", "z1__z2"]
        labels = self._maybe(0.3, **{ZONE: zones, OLD_ZONE: zones})
        self.volumes.append({"metadata": {"name": name, "labels": labels}, "spec": volume})
        metadata = {"namespace": namespace, "name": name}
        claim = {"resources": {"requests": size}, **modes}
        if state != "unbound":
            claim["volumeName"] = name
        if state not in ("unbound", "promised"):
            metadata["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
        self.claims.append({"metadata": metadata, "spec": claim})
        return name
