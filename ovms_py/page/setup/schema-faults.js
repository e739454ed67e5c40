// What is wrong with a JSON schema. Tools come in every draft from 4 to 2020-12, so what any of them allows passes.

export const words = (text) => new Set(text.trim().split(/\s+/));

const isHuge = (value) => JSON.isRawJSON?.(value) ?? false; // a number that the editor keeps as its digits
export const isObject = (value) => value instanceof Object && !Array.isArray(value);
const isText = (value) => typeof value === "string";
const isFlag = (value) => typeof value === "boolean";
const isNumber = (value) => typeof value === "number" || isHuge(value);
const numberOf = (value) => (isHuge(value) ? Number(value.rawJSON) : value);
const isCount = (value) => Number.isInteger(numberOf(value)) && numberOf(value) >= 0;
const isSchema = (value) => isObject(value) || isFlag(value);
const isFilledList = (value) => Array.isArray(value) && value.length > 0;
const areDistinct = (list) => new Set(list).size === list.length;
const isNames = (value) => Array.isArray(value) && value.every(isText) && areDistinct(value);
const isMapOf = (test) => (value) => isObject(value) && Object.values(value).every(test);

const A_SCHEMA = 'a schema, such as {"type": "string"}';
const TYPES = words("string number integer boolean array object null");
const ONE_SCHEMA = `additionalItems unevaluatedItems contains additionalProperties unevaluatedProperties propertyNames
  not if then else contentSchema`;
const LISTED_SCHEMAS = "prefixItems anyOf oneOf allOf";
const NAMED_SCHEMAS = "properties patternProperties dependentSchemas $defs definitions";

// Keywords, a test of their value, and what the test asks for.
const RULES = new Map(
  [
    [ONE_SCHEMA, isSchema, A_SCHEMA],
    [LISTED_SCHEMAS, isFilledList, "a list of one or more schemas"],
    [NAMED_SCHEMAS, isObject, "an object with a schema for each name"],
    ["items", (value) => isSchema(value) || isFilledList(value), A_SCHEMA],
    ["type", (value) => isText(value) || (isNames(value) && value.length), "a type, or a list of different ones"],
    ["enum", isFilledList, "a list of one or more values"],
    ["examples", Array.isArray, "a list"],
    ["required", isNames, 'a list of different names, beside "properties"'],
    ["dependentRequired", isMapOf(isNames), "an object with a list of names for each name"],
    ["dependencies", isMapOf((value) => isNames(value) || isSchema(value)), "an object of schemas or lists of names"],
    ["minimum maximum", isNumber, "a number"],
    ["exclusiveMinimum exclusiveMaximum", (value) => isNumber(value) || isFlag(value), "a number"],
    ["multipleOf", (value) => isNumber(value) && numberOf(value) > 0, "a number above 0"],
    [
      "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties",
      isCount,
      "a whole number from 0 up",
    ],
    ["uniqueItems nullable deprecated readOnly writeOnly $recursiveAnchor", isFlag, "true or false"],
    ["pattern", (value) => isText(value) && isPattern(value), "a valid regular expression"],
    [
      `title description format contentEncoding contentMediaType id $id $schema $comment $ref $anchor $dynamicRef
       $dynamicAnchor $recursiveRef`,
      isText,
      "a string",
    ],
    ["const default example discriminator externalDocs xml propertyOrdering $vocabulary", () => true],
  ].flatMap(([keywords, test, expected]) => [...words(keywords)].map((keyword) => [keyword, { test, expected }])),
);
const HOLD_SCHEMAS = words(`${ONE_SCHEMA} ${LISTED_SCHEMAS} items`);
const NAME_SCHEMAS = words(NAMED_SCHEMAS);
const BOUNDED = ["imum", "Length", "Items", "Contains", "Properties"];
// These apply a schema to the same value, so each of the two may require what the other lists.
const IN_PLACE = words("allOf anyOf oneOf not if then else dependentSchemas");
const ADD_PROPERTIES = [...IN_PLACE, "$ref", "patternProperties", "additionalProperties", "unevaluatedProperties"];

export const isKeyword = (key) => RULES.has(key);

/** `isPart` if it applies to the same value as the schema around it. */
export function* schemaFaults(schema, path, root = schema, isPart = false) {
  if (isFlag(schema)) return;
  if (!isObject(schema)) return yield `${path} must be ${A_SCHEMA}`;
  for (const [key, value] of Object.entries(schema)) {
    const [rule, at] = [RULES.get(key), `${path}.${key}`];
    if (!rule) {
      const advice = value?.type ? '. A parameter belongs inside "properties"' : "";
      if (!key.startsWith("x-")) yield `${path} has the unknown key "${key}"${advice}`;
    } else if (!rule.test(value)) yield `${at} must be ${rule.expected}`;
    else if (key === "type") yield* typeFaults([value].flat(), path);
    else if (key === "$ref") yield* referenceFaults(value, path, root);
    else {
      for (const [step, member] of members(key, value)) yield* schemaFaults(member, at + step, root, IN_PLACE.has(key));
    }
  }
  yield* contradictions(schema, path);
  if (isPart) return;
  for (const name of unlisted(schema)) yield `${path} requires "${name}", which is not among its properties`;
}

/** The schemas in a keyword's value, each with its step of the path. */
function members(key, value) {
  if (NAME_SCHEMAS.has(key)) return Object.entries(value).map(([name, member]) => [`.${name}`, member]);
  if (!HOLD_SCHEMAS.has(key)) return [];
  return Array.isArray(value) ? value.map((member, index) => [`[${index}]`, member]) : [["", value]];
}

function* typeFaults(types, path) {
  for (const type of types.filter((type) => !TYPES.has(type))) {
    yield `${path} has the type "${type}", which is none of ${[...TYPES].join(", ")}`;
  }
}

function* contradictions(schema, path) {
  for (const [least, most] of BOUNDED.map((ending) => [`min${ending}`, `max${ending}`])) {
    const [low, high] = [schema[least], schema[most]].map(numberOf);
    if (isNumber(low) && isNumber(high) && low > high) yield `${path}.${least} is above its ${most}`;
  }
  const types = [schema.type].flat();
  if (isFilledList(schema.enum) && types.every((type) => TYPES.has(type))) {
    const fits = (value) => types.some((type) => hasType(value, type));
    if (!schema.enum.some(fits)) yield `no value of ${path}.enum has the type ${types.join(" or ")}`;
  }
}

function hasType(value, type) {
  if (type === "integer") return Number.isInteger(numberOf(value));
  if (Array.isArray(value)) return type === "array";
  return type === (value === null ? "null" : typeof numberOf(value));
}

function unlisted(schema) {
  const { properties, required } = schema;
  if (!isObject(properties) || !isNames(required) || ADD_PROPERTIES.some((key) => schema[key])) return [];
  return required.filter((name) => !Object.hasOwn(properties, name));
}

/** Python and PCRE also have groups, flags and possessive quantifiers that a browser lacks. */
function isPattern(source) {
  const common = source
    .replace(/\(\?(P<\w+>|>|[a-zA-Z-]+:|P=|#|[a-zA-Z]+(?=\)))/g, "(?:x")
    .replace(/([*+?}])\+/g, "$1");
  return ["", "u"].some((flags) => {
    try {
      return new RegExp(common, flags);
    } catch {
      return false;
    }
  });
}

function* referenceFaults(reference, path, root) {
  const [address, fragment = ""] = reference.split("#");
  const names = (keys, name) => keys.some((key) => JSON.stringify(root).includes(`"${key}":${JSON.stringify(name)}`));
  if (address) {
    if (!names(["$id", "id"], address)) yield `${path} refers to ${reference}, which is not in this schema`;
    return;
  }
  const isAnchor = fragment && !fragment.startsWith("/");
  const exists = isAnchor
    ? names(["$anchor", "$dynamicAnchor"], fragment) || names(["$id", "id"], reference)
    : isSchema(pointedAt(fragment, root));
  if (!exists) yield `${path} refers to ${reference}, which does not exist`;
}

function pointedAt(pointer, root) {
  try {
    const keys = decodeURIComponent(pointer).split("/").slice(1);
    return keys
      .map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"))
      .reduce((value, key) => (Object.hasOwn(value, key) ? value[key] : undefined), root);
  } catch {
    return undefined; // a step on the way is missing
  }
}
