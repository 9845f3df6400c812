package main

import (
	"bytes"
	"encoding/csv"
	"fmt"
	"math"
	"os"
	"sort"
	"strconv"
	"time"
)

const maxRows = 20_000_000

// row holds NaN for an empty cell.
type row struct {
	time  int64
	value float64
}

// readSeries returns at least two rows, in order of time.
func readSeries(path, column string) ([]row, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	records, err := csv.NewReader(bytes.NewReader(bytes.TrimPrefix(content, []byte("\ufeff")))).ReadAll()
	if err != nil {
		return nil, err
	}
	if len(records) < 3 || len(records) > maxRows {
		return nil, fmt.Errorf("%s must have a header, and 2 to %d rows", path, maxRows)
	}
	places := map[string]int{}
	for place, name := range records[0] {
		places[name] = place
	}
	timeAt, hasTime := places["time"]
	valueAt, hasValue := places[column]
	if !hasTime || !hasValue {
		return nil, fmt.Errorf("%s must have the columns time and %s", path, column)
	}
	rows := make([]row, len(records)-1)
	for i, record := range records[1:] {
		moment, err := time.Parse(time.RFC3339, record[timeAt])
		rows[i] = row{moment.UnixMicro(), math.NaN()}
		if err == nil && record[valueAt] != "" {
			rows[i].value, err = strconv.ParseFloat(record[valueAt], 64)
		}
		if err != nil {
			return nil, fmt.Errorf("%s, line %d: %w", path, i+2, err)
		}
	}
	sort.Slice(rows, func(i, j int) bool { return rows[i].time < rows[j].time })
	for i := range rows[1:] {
		if rows[i].time == rows[i+1].time {
			return nil, fmt.Errorf("%s has two rows for %s", path, time.UnixMicro(rows[i].time).UTC())
		}
	}
	return rows, nil
}
