// For what depends on several parts of the page at once: the model, the tools, the draft and the history.

const listeners = [];

export const onChange = (listener) => listeners.push(listener);

export const changed = () => listeners.forEach((listener) => listener());
