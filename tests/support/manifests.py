"""Looks up what Kubernetes objects refer to. An API server does not, so a bad name shows only in a pod."""

# A field that names another object, that object's kind, and where the field has its name.
OBJECT_FIELDS = {
    "configMapRef": ("ConfigMap", "name"),
    "configMapKeyRef": ("ConfigMap", "name"),
    "configMap": ("ConfigMap", "name"),
    "secretRef": ("Secret", "name"),
    "secretKeyRef": ("Secret", "name"),
    "secret": ("Secret", "secretName"),
    "imagePullSecrets": ("Secret", "name"),
    "persistentVolumeClaim": ("PersistentVolumeClaim", "claimName"),
}
NAME_FIELDS = {
    "serviceAccountName": "ServiceAccount",
    "priorityClassName": "PriorityClass",
    "runtimeClassName": "RuntimeClass",
}


def fields_in(tree):
    """Every key and value at any depth. A list counts as one value for each of its members."""
    if isinstance(tree, list):
        for member in tree:
            yield from fields_in(member)
    elif isinstance(tree, dict):
        for key, value in tree.items():
            for member in value if isinstance(value, list) else [value]:
                yield key, member
                yield from fields_in(member)


def pods_in(tree):
    return (value for key, value in fields_in(tree) if key == "spec" and "containers" in value)


def unresolved_references(objects):
    missing = []
    for owner in objects:
        namespace = owner["metadata"].get("namespace")
        visible = {
            (each["kind"], each["metadata"]["name"]): each
            for each in objects
            if each["metadata"].get("namespace") in (namespace, None)
        }
        if namespace and ("Namespace", namespace) not in visible:
            missing.append(f"Namespace {namespace}")
        for pod in pods_in(owner):
            missing += _missing_objects(pod, visible)
            missing += _missing_within(pod)
        if owner["kind"] == "Service":
            missing += _missing_targets(owner["spec"], visible.values())
    return missing


def _missing_objects(pod, visible):
    for field, value in fields_in(pod):
        if field in NAME_FIELDS and (NAME_FIELDS[field], value) not in visible:
            yield f"{NAME_FIELDS[field]} {value}"
        if field not in OBJECT_FIELDS:
            continue
        kind, name_field = OBJECT_FIELDS[field]
        name = value.get(name_field) or value["name"]
        if (kind, name) not in visible:
            yield f"{kind} {name}"
            continue
        for inner_field, key in fields_in(value):
            if inner_field == "key" and key not in visible[kind, name]["data"]:
                yield f"{key} in {kind} {name}"


def _missing_within(pod):
    volumes = {volume["name"] for volume in pod.get("volumes", ())}
    for container in [*pod["containers"], *pod.get("initContainers", ())]:
        for mount in container.get("volumeMounts", ()):
            if mount["name"] not in volumes:
                yield f"volume {mount['name']}"
        port_names = {port.get("name") for port in container.get("ports", ())}
        for field, port in fields_in(container):
            if field == "port" and isinstance(port, str) and port not in port_names:
                yield f"port {port}"


def _missing_targets(service, objects):
    ports = set()
    for field, template in fields_in(list(objects)):
        if field != "template":
            continue
        labels = template.get("metadata", {}).get("labels", {})
        if labels.items() >= service["selector"].items():
            for container in template["spec"]["containers"]:
                for port in container.get("ports", ()):
                    ports |= {port.get("name"), port["containerPort"]}
    for port in service["ports"]:
        target = port.get("targetPort", port["port"])
        if target not in ports:
            yield f"a pod with port {target}"
