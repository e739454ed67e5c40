// What is wrong with tools that the server may still take. It shows them to the model as they are, or drops a part.

import { isKeyword, isObject, schemaFaults, words } from "./schema-faults.js";

const WRAPPER_KEYS = words("type function");
// After the first seven, what MCP and the Messages API add for other readers than the model.
const TOOL_KEYS = words(`type name description parameters input_schema inputSchema strict
  title annotations outputSchema icons execution _meta cache_control`);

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
  if (typeof (definition.description ?? "") !== "string") yield "the description must be a string";
  if (typeof (definition.strict ?? false) !== "boolean") yield "strict must be true or false";
  const schema = schemaOf(definition) ?? {};
  if (!isObject(schema)) return yield "the parameters must be a JSON schema, which is an object";
  yield* schemaFaults(schema, "parameters");
  if (![schema.type ?? "object"].flat().includes("object")) yield 'parameters.type must be "object"';
}

const unknownKeys = (object, known) => Object.keys(object).filter((key) => !known.has(key));
