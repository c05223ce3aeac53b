// A night window: jobs with a priority below 0 start only at night, behind all others.
import * as lines from 'heddle:scheduler/lines@0.1.0';

const HOUR = 3_600_000n, ANY_TIME = 0, NIGHT = 1;
let from = 0n, to = 0n;

/** @type {Policy['describe']} */
export const describe = () => ({
  name: 'my-policy', summary: 'Low priorities wait for the night.', topics: {}, abilities: {},
  settings: [{ name: 'night', default: '20-6', help: 'from which hour to which, in UTC' }],
});

/** @type {Policy['configure']} */
export function configure(settings) {
  const hours = Object.fromEntries(settings).night.match(/^(1?\d|2[0-3])-(1?\d|2[0-3])$/);
  if (!hours || hours[1] === hours[2]) throw 'night takes two hours from 0 to 23, as in 20-6';
  [from, to] = [BigInt(hours[1]), BigInt(hours[2])];
}

/** @type {Policy['observe']} */
export function observe(now, events) {
  for (const { tag, val: ask } of events) {
    if (tag === 'ask-changed') lines.join(ask.id, ask.priority < 0 ? NIGHT : ANY_TIME, -ask.priority, 0);
  }
}

/** @type {Policy['schedule']} */
export function schedule(now) {
  lines.serve(ANY_TIME);
  const sinceDusk = (now + (24n - from) * HOUR) % (24n * HOUR);
  if (sinceDusk < ((to + 24n - from) % 24n) * HOUR) lines.serve(NIGHT);
  return now - sinceDusk + 24n * HOUR; // Call again at the next dusk.
}

export const explain = () => `a priority below 0 starts only from ${from}:00 to ${to}:00 UTC`;
export const admit = () => {};
export const shares = () => [];
