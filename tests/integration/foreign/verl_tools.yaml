tools:
  - class_name: verl_tools.Look
    config:
      type: native
      thing: cup
    tool_schema:
      type: function
      function:
        name: look
        description: Opens a door.
        parameters:
          type: object
          properties:
            key:
              type: string
              description: The door's letter.
          required: [key]
