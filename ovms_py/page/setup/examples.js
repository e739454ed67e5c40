// Ready tools, each with a question that calls for it.

function example(name, description, properties, required, question) {
  const parameters = { type: "object", properties, required };
  return { name, question, tool: { type: "function", function: { name, description, parameters } } };
}

export const EXAMPLES = [
  example(
    "calculate_tip",
    "Calculate the tip for a bill.",
    {
      bill_total: { type: "number" },
      tip_percentage: { type: "number" },
    },
    ["bill_total", "tip_percentage"],
    "My bill is $100. How much is an 18% tip?",
  ),
  example(
    "get_weather",
    "Get the current weather in a city.",
    {
      city: { type: "string" },
      unit: { type: "string", enum: ["celsius", "fahrenheit"] },
    },
    ["city"],
    "What is the weather in Oslo and in Lisbon?",
  ),
  example(
    "create_event",
    "Add an event to the calendar.",
    {
      title: { type: "string" },
      date: { type: "string", description: "As YYYY-MM-DD." },
      guests: { type: "array", items: { type: "string" }, description: "Email addresses." },
    },
    ["title", "date"],
    "Put a design review on 3 March 2027, and invite team@example.com.",
  ),
];
