# InferenceModel, which Gateway API Inference Extension dropped after 0.5. Objects written for 0.5 apply unchanged.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencemodels.inference.networking.x-k8s.io
spec:
  group: inference.networking.x-k8s.io
  scope: Namespaced
  names: {kind: InferenceModel, plural: inferencemodels, singular: inferencemodel}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Model, type: string, jsonPath: .spec.modelName}
        - {name: Pool, type: string, jsonPath: .spec.poolRef.name}
        - {name: Criticality, type: string, jsonPath: .spec.criticality}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Gives a model name that clients use a priority, and splits its traffic among served models.
          type: object
          properties:
            spec:
              type: object
              required: [modelName, poolRef]
              properties:
                modelName:
                  description: Compared with `model` in the request body. If two objects of a pool share it, the older wins.
                  type: string
                  maxLength: 256
                  x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: modelName cannot change; create another InferenceModel
                criticality:
                  description: Priority 1, 0 or -1. Only Sheddable requests are refused when the pool is saturated.
                  type: string
                  enum: [Critical, Standard, Sheddable]
                poolRef:
                  description: The InferencePool, in this namespace. The picker compares the name only.
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, minLength: 1, maxLength: 253}
                    group: {type: string, maxLength: 253, default: inference.networking.x-k8s.io}
                    kind: {type: string, minLength: 1, maxLength: 63, default: InferencePool}
                targetModels:
                  description: Each request goes to one of these, drawn by weight. With none, the name is unchanged.
                  type: array
                  maxItems: 10
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, maxLength: 253}
                      weight: {type: integer, format: int32, minimum: 0, maximum: 1000000}
                  x-kubernetes-validations:
                    - rule: self.all(t, has(t.weight) == has(self[0].weight))
                      message: give every target a weight, or none
            status:
              description: The picker does not write this.
              type: object
              x-kubernetes-preserve-unknown-fields: true
