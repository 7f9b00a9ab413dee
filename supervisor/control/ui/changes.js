// Whatever changes the page's state calls `changed`, and main.js draws the page again.

const listeners = [];

export const onChange = (listener) => listeners.push(listener);
export const changed = () => listeners.forEach((listener) => listener());
