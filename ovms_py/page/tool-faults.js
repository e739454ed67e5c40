// What is wrong with tools that the server would still take. It shows them to the model as they are, or drops a part.

const words = (text) => new Set(text.trim().split(/\s+/));

const TYPES = words("string number integer boolean array object null");
const WRAPPER_KEYS = words("type function");
// After the first seven, what MCP and the Messages API add for other readers than the model.
const TOOL_KEYS = words(`type name description parameters input_schema inputSchema strict
  title annotations outputSchema icons execution _meta cache_control`);
const HOLD_SCHEMAS = words(`items prefixItems additionalItems unevaluatedItems contains additionalProperties
  unevaluatedProperties propertyNames anyOf oneOf allOf not if then else contentSchema`);
const NAME_SCHEMAS = words("properties patternProperties dependentSchemas $defs definitions");
const OTHER_KEYWORDS = words(`type enum const required dependentRequired dependencies title description default
  example examples format pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength
  minItems maxItems uniqueItems minContains maxContains minProperties maxProperties nullable deprecated readOnly
  writeOnly discriminator contentEncoding contentMediaType $ref $schema $id $anchor $comment`);

const isObject = (value) => value?.constructor === Object;

export const schemaOf = (definition) => definition.parameters ?? definition.input_schema ?? definition.inputSchema;

/** `tools` are as the user wrote them, each with a name. */
export function toolFaults(tools) {
  const names = tools.map((tool) => (tool.function ?? tool).name);
  const twice = new Set(names.filter((name, index) => names.indexOf(name) < index));
  return [
    ...[...twice].map((name) => `More than one tool is named ${name}.`),
    ...tools.flatMap((tool, index) => [...faultsOf(tool)].map((fault) => `${names[index]}: ${fault}.`)),
  ];
}

function* faultsOf(tool) {
  const definition = tool.function ?? tool;
  for (const key of tool.function ? unknownKeys(tool, WRAPPER_KEYS) : []) {
    yield TOOL_KEYS.has(key) ? `"${key}" belongs inside "function"` : `the unknown key "${key}" is left out`;
  }
  for (const key of unknownKeys(definition, TOOL_KEYS)) {
    yield isKeyword(key) ? `"${key}" belongs inside "parameters"` : `the unknown key "${key}" is left out`;
  }
  const schema = schemaOf(definition) ?? {};
  if (isObject(schema)) yield* schemaFaults(schema, "parameters", schema);
  else yield "the parameters must be a JSON schema, which is an object";
}

function* schemaFaults(schema, path, root) {
  if (typeof schema === "boolean") return;
  if (!isObject(schema)) return yield `${path} must be a schema, such as {"type": "string"}`;
  for (const type of [schema.type ?? []].flat().filter((type) => !TYPES.has(type))) {
    yield `${path} has the type ${JSON.stringify(type)}, which is none of ${[...TYPES].join(", ")}`;
  }
  if ("$ref" in schema && !resolves(schema.$ref, root)) yield `${path} refers to ${schema.$ref}, which does not exist`;
  for (const [key, value] of Object.entries(schema)) {
    const at = `${path}.${key}`;
    if (NAME_SCHEMAS.has(key) && !isObject(value)) yield `${at} must be an object`;
    else if (NAME_SCHEMAS.has(key)) {
      for (const [name, member] of Object.entries(value)) yield* schemaFaults(member, `${at}.${name}`, root);
    } else if (HOLD_SCHEMAS.has(key)) {
      for (const member of [value].flat()) yield* schemaFaults(member, at, root);
    } else if (!isKeyword(key) && !key.startsWith("x-")) {
      yield `${path} has the unknown key "${key}"${value?.type ? '. A parameter belongs inside "properties"' : ""}`;
    }
  }
}

function resolves(reference, root) {
  if (typeof reference !== "string" || !reference.startsWith("#")) return false;
  const [anchor, ...steps] = reference.slice(1).split("/");
  if (anchor) return JSON.stringify(root).includes(`"$anchor":${JSON.stringify(anchor)}`);
  try {
    const keys = steps.map((step) => decodeURIComponent(step).replaceAll("~1", "/").replaceAll("~0", "~"));
    return keys.reduce((value, key) => (Object.hasOwn(value, key) ? value[key] : undefined), root) !== undefined;
  } catch {
    return false; // a step on the way is missing
  }
}

const isKeyword = (key) => HOLD_SCHEMAS.has(key) || NAME_SCHEMAS.has(key) || OTHER_KEYWORDS.has(key);

const unknownKeys = (object, known) => Object.keys(object).filter((key) => !known.has(key));
