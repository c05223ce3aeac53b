/// <reference path="./heddle-scheduler-types.d.ts" />
declare module 'heddle:scheduler/units@0.1.0' {
  /**
   * Reads text such as `90s`, `1h30m` or `7d`.
   *
   * @throws {Error & { payload: string }} The error of the result, as the `payload` of the thrown error.
   */
  export function parseDuration(text: string): Millis;
  export function showDuration(time: Millis): string;
  export function showResources(amounts: Resources): string;
  export type Millis = import('heddle:scheduler/types@0.1.0').Millis;
  export type Resources = import('heddle:scheduler/types@0.1.0').Resources;
}
